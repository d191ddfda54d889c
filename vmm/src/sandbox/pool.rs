//! Guests that are restored ahead of their request. Each is handed out once.

use std::collections::VecDeque;
use std::iter;
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, lock};
use spacelet_worker::supervisor::Zygote;

use super::guest::NewGuest;
use super::mode::{Wait, block_on};
use super::program::Language;
use super::timeouts::default_deadline;
use super::working_sets::Workload;

const MAX_POOL_SIZE: usize = 1024;
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Lets a short program finish before the restore of its replacement competes with it. With one
/// CPU the program would wait for all of that restore.
static REFILL_DELAY: LazyLock<Duration> = LazyLock::new(|| {
    let has_spare_cpu = thread::available_parallelism().is_ok_and(|count| count.get() > 1);
    Duration::from_millis(if has_spare_cpu { 5 } else { 100 })
});

/// A template's pools, one for each language of a first program, and the thread that keeps them at
/// their sizes. Dropping it discards the guests that wait in them.
#[derive(Debug, Default)]
pub(crate) struct Pools {
    shared: Arc<Shared>,
    /// Started with the first pool.
    filler: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    pools: Vec<Pool>,
    /// When the filler next acts. `None` while each pool has its size.
    due_at: Option<Instant>,
    is_closed: bool,
}

#[derive(Debug)]
struct Pool {
    language: Option<Language>,
    size: usize,
    /// The oldest is first.
    guests: VecDeque<NewGuest>,
}

pub(crate) fn check_pool_size(size: usize) -> Result<()> {
    if size > MAX_POOL_SIZE {
        return Err(Error::invalid(
            "the size of a pool",
            format!("is {size}, but must be at most {MAX_POOL_SIZE}"),
        ));
    }
    Ok(())
}

impl Pools {
    /// The pool grows or shrinks in the background.
    pub(crate) fn resize(
        &self,
        zygote: &Arc<Zygote>,
        language: Option<Language>,
        size: usize,
    ) -> Result<()> {
        check_pool_size(size)?;
        let mut state = lock(&self.shared.state);
        let pool = state.pool_for(language);
        if pool.size == size {
            return Ok(());
        }
        self.start_filler(zygote)?;
        pool.size = size;
        self.shared.schedule(&mut state);
        Ok(())
    }

    /// A live guest, if one is waiting. Without a language, one of any pool will do.
    pub(super) fn take(&self, language: Option<Language>) -> Option<NewGuest> {
        let mut state = lock(&self.shared.state);
        let (own, others): (Vec<_>, Vec<_>) = state
            .pools
            .iter_mut()
            .filter(|pool| !pool.guests.is_empty())
            .partition(|pool| pool.language == language);
        let others = others.into_iter().filter(|_| language.is_none());
        let mut suitable = own.into_iter().chain(others).peekable();
        suitable.peek()?;
        let taken = suitable.find_map(|pool| {
            iter::from_fn(|| pool.guests.pop_front()).find(|new| !new.guest.worker().has_ended())
        });
        self.shared.schedule(&mut state);
        taken
    }

    /// How many guests are waiting.
    pub(crate) fn count(&self) -> usize {
        let state = lock(&self.shared.state);
        state.pools.iter().map(|pool| pool.guests.len()).sum()
    }

    /// Waits until each pool has its size, or until the timeout.
    pub(crate) fn wait_until_full(&self, timeout: Duration) {
        let Shared { state, changed } = &*self.shared;
        drop(changed.wait_timeout_while(lock(state), timeout, |state| state.due_at.is_some()));
    }

    fn start_filler(&self, zygote: &Arc<Zygote>) -> Result<()> {
        let mut filler = lock(&self.filler);
        if filler.is_none() {
            let shared = self.shared.clone();
            let zygote = zygote.clone();
            let thread = thread::Builder::new()
                .name("spacelet-pool".into())
                .spawn(move || shared.keep_sizes(&zygote));
            *filler = Some(thread.during("start the pool's thread")?);
        }
        Ok(())
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        if let Some(filler) = lock(&self.filler).take() {
            lock(&self.shared.state).is_closed = true;
            self.shared.changed.notify_all();
            let _ = filler.join();
        }
    }
}

impl State {
    fn pool_for(&mut self, language: Option<Language>) -> &mut Pool {
        let known = self.pools.iter().position(|pool| pool.language == language);
        let index = known.unwrap_or(self.pools.len());
        if known.is_none() {
            self.pools.push(Pool {
                language,
                size: 0,
                guests: VecDeque::new(),
            });
        }
        &mut self.pools[index]
    }

    fn remove_surplus_guest(&mut self) -> Option<NewGuest> {
        let mut pools = self.pools.iter_mut();
        let pool = pools.find(|pool| pool.guests.len() > pool.size)?;
        pool.guests.pop_front()
    }

    /// The language of the emptiest pool that lacks a guest.
    fn next_to_fill(&self) -> Option<Option<Language>> {
        self.pools
            .iter()
            .filter(|pool| pool.guests.len() < pool.size)
            .min_by_key(|pool| pool.guests.len())
            .map(|pool| pool.language)
    }
}

impl Shared {
    fn schedule(&self, state: &mut State) {
        if state.due_at.is_none() {
            state.due_at = Some(Instant::now() + *REFILL_DELAY);
            self.changed.notify_all();
        }
    }

    /// Restores or discards one guest at a time, without the lock, until the pools are closed.
    fn keep_sizes(&self, zygote: &Arc<Zygote>) {
        loop {
            let mut state = lock(&self.state);
            if state.is_closed {
                return;
            }
            let delay = state.due_at.map_or(Duration::MAX, |time| {
                time.saturating_duration_since(Instant::now())
            });
            if !delay.is_zero() {
                drop(self.changed.wait_timeout(state, delay));
            } else if let Some(surplus) = state.remove_surplus_guest() {
                drop(state);
                drop(surplus);
            } else if let Some(language) = state.next_to_fill() {
                drop(state);
                let restored = restore(zygote, language);
                let mut state = lock(&self.state);
                match restored {
                    Ok(guest) => state.pool_for(language).guests.push_back(guest),
                    // Meanwhile requests find the pool empty, and get the error themselves.
                    Err(_) => state.due_at = Some(Instant::now() + RETRY_DELAY),
                }
            } else {
                state.due_at = None;
                self.changed.notify_all();
            }
        }
    }
}

fn restore(zygote: &Arc<Zygote>, language: Option<Language>) -> Result<NewGuest> {
    let new = NewGuest::restore(zygote, Workload::largest(language))?;
    block_on(new.guest.wait_for_resume(Wait::Block, default_deadline()))?;
    // This reads the worker's first events, which would otherwise delay the caller.
    new.guest.worker().time_to_first_exit(Instant::now())?;
    Ok(new)
}
