//! Guests that are restored ahead of their request. Each is handed out once.

use std::iter;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use spacelet_error::{During, Result, lock};
use spacelet_worker::supervisor::Zygote;
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::guest::NewGuest;
use super::mode::{Wait, block_on};
use super::program::Language;
use super::timeouts::default_deadline;
use super::working_sets::Workload;

/// Lets a short program finish before the restore of its replacement competes with it.
const REFILL_DELAY: Duration = Duration::from_millis(5);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const FULL_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Dropping it discards the guests that wait in it.
#[derive(Debug)]
pub(crate) struct Pool {
    pub(super) language: Language,
    guests: Mutex<Receiver<NewGuest>>,
    filler: Option<JoinHandle<()>>,
}

impl Pool {
    /// `size` must not be zero.
    pub(crate) fn start(zygote: Arc<Zygote>, language: Language, size: usize) -> Result<Self> {
        let (sender, receiver) = channel(size);
        let filler = thread::Builder::new()
            .name("spacelet-pool".into())
            .spawn(move || fill(&sender, &zygote, language))
            .during("start the pool's thread")?;
        Ok(Self {
            language,
            guests: Mutex::new(receiver),
            filler: Some(filler),
        })
    }

    /// A live guest, if one is waiting.
    pub(super) fn take(&self) -> Option<NewGuest> {
        iter::from_fn(|| lock(&self.guests).try_recv().ok())
            .find(|new| !new.guest.worker().has_ended())
    }

    /// Waits until the pool is full, or until the timeout.
    pub(crate) fn wait_until_full(&self, timeout: Duration) {
        let start = Instant::now();
        let size = lock(&self.guests).max_capacity();
        while lock(&self.guests).len() < size && start.elapsed() < timeout {
            thread::sleep(FULL_POLL_INTERVAL);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.guests).close();
        if let Some(filler) = self.filler.take() {
            filler.thread().unpark();
            let _ = filler.join();
        }
    }
}

/// Keeps the pool full until it is closed. It pauses by parking, so that a drop can wake it.
fn fill(guests: &Sender<NewGuest>, zygote: &Arc<Zygote>, language: Language) {
    while !guests.is_closed() {
        if guests.capacity() == 0 {
            drop(block_on(guests.reserve()));
            thread::park_timeout(REFILL_DELAY);
            continue;
        }
        match restore(zygote, language) {
            Ok(guest) => drop(guests.try_send(guest)),
            // Meanwhile requests find the pool empty, and get the error themselves.
            Err(_) => thread::park_timeout(RETRY_DELAY),
        }
    }
}

fn restore(zygote: &Arc<Zygote>, language: Language) -> Result<NewGuest> {
    let new = NewGuest::restore(zygote, Workload::largest(Some(language)))?;
    block_on(new.guest.wait_for_resume(Wait::Block, default_deadline()))?;
    // This reads the worker's first events, which would otherwise delay the caller.
    new.guest.worker().time_to_first_exit(Instant::now())?;
    Ok(new)
}
