//! Guests that are restored ahead of their request. Each is handed out once.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use spacelet_error::{During, Result, lock};
use spacelet_worker::supervisor::Zygote;

use super::guest::Guest;
use super::working_sets;
use crate::Language;

/// Lets a short program finish before the restore of its replacement competes with it.
const REFILL_DELAY: Duration = Duration::from_millis(5);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Dropping it discards the guests that wait in it.
#[derive(Debug)]
pub(crate) struct Pool {
    pub(super) language: Language,
    shared: Arc<Shared>,
    filler: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    size: usize,
    stock: Mutex<Stock>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Stock {
    guests: VecDeque<Guest>,
    closed: bool,
}

impl Pool {
    pub(crate) fn start(zygote: Arc<Zygote>, language: Language, size: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            size,
            stock: Mutex::default(),
            changed: Condvar::new(),
        });
        let theirs = shared.clone();
        let filler = thread::Builder::new()
            .name("spacelet-pool".into())
            .spawn(move || theirs.fill(&zygote, language))
            .during("start the pool's thread")?;
        Ok(Self {
            language,
            shared,
            filler: Some(filler),
        })
    }

    /// A live guest, if one is waiting.
    pub(super) fn take(&self) -> Option<Guest> {
        loop {
            let guest = lock(&self.shared.stock).guests.pop_front()?;
            self.shared.changed.notify_all();
            if guest.channel.worker.check_alive().is_ok() {
                return Some(guest);
            }
        }
    }

    /// Whether it was full before `patience` ran out.
    pub(crate) fn await_full(&self, patience: Duration) -> bool {
        let is_full = |stock: &Stock| stock.guests.len() >= self.shared.size;
        is_full(&self.shared.wait(patience, is_full))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.shared.stock).closed = true;
        self.shared.changed.notify_all();
        let _ = self.filler.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn fill(&self, zygote: &Arc<Zygote>, language: Language) {
        let mut delay = Duration::ZERO;
        while !self.wait(delay, |stock| stock.closed).closed {
            // After a failure, requests find the pool empty and meet the error themselves.
            let Ok(guest) = restore(zygote, language) else {
                delay = RETRY_DELAY;
                continue;
            };
            let mut stock = lock(&self.stock);
            stock.guests.push_back(guest);
            self.changed.notify_all();
            let is_full = stock.guests.len() >= self.size;
            drop(stock);
            delay = if is_full {
                REFILL_DELAY
            } else {
                Duration::ZERO
            };
            drop(self.wait(Duration::MAX, |stock| {
                stock.closed || stock.guests.len() < self.size
            }));
        }
    }

    fn wait(&self, patience: Duration, until: impl Fn(&Stock) -> bool) -> MutexGuard<'_, Stock> {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.stock), patience, |stock| !until(stock));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

fn restore(zygote: &Arc<Zygote>, language: Language) -> Result<Guest> {
    let guest = Guest::spawn(zygote, working_sets::preparation(Some(language)))?;
    guest.channel.turn().await_resume()?;
    // Otherwise these events would be read on the caller's time.
    guest.channel.worker.time_to_first_exit(Instant::now())?;
    Ok(guest)
}
