//! Lets sandboxes start while there is room, and has a bounded number wait their turn.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::config::Limits;
use super::{Code, Key, Problem, Result};

pub struct Admission {
    running: Arc<Semaphore>,
    most_running: u32,
    /// In MiB.
    memory: Arc<Semaphore>,
    most_memory: u32,
    queue: Semaphore,
    most_waiting: u32,
    patience: Duration,
}

/// The room for one sandbox, until it is dropped.
pub struct Seat {
    _permits: [Option<OwnedSemaphorePermit>; 3],
}

impl Admission {
    pub fn new(limits: &Limits) -> Self {
        let (most_running, most_memory) = (limits.running.get(), mib(limits.memory()));
        Self {
            running: Arc::new(Semaphore::new(most_running as usize)),
            most_running,
            memory: Arc::new(Semaphore::new(most_memory as usize)),
            most_memory,
            queue: Semaphore::new(limits.queue as usize),
            most_waiting: limits.queue,
            patience: limits.queue_wait.0,
        }
    }

    pub async fn admit_one(&self, key: &Key, memory: u64) -> Result<Seat> {
        self.admit(key, 1, memory).await?.pop().ok_or_else(stopping)
    }

    /// Seats for all of `count` sandboxes of this size, or for none.
    pub async fn admit(&self, key: &Key, count: u32, memory: u64) -> Result<Vec<Seat>> {
        let (each, total) = (mib(memory), mib(memory).saturating_mul(count));
        let allowed = (key.profile.settings.running).map_or(u32::MAX, |most| most.get());
        let (most_running, most_memory) = (self.most_running.min(allowed), self.most_memory);
        if count > most_running || total > most_memory {
            return Err(Code::Forbidden.because(format_args!(
                "{count} × {each} MiB is over the limit of {most_running} running sandboxes and {most_memory} MiB"
            )));
        }
        let mut quota = (key.running.clone().try_acquire_many_owned(count)).map_err(|_| {
            Code::Busy.because(format!("this key may run {allowed} sandboxes at once"))
        })?;
        let mut room = std::pin::pin!(tokio::task::unconstrained(async {
            let running = self.running.clone().acquire_many_owned(count).await?;
            let memory = self.memory.clone().acquire_many_owned(total).await?;
            Ok::<_, tokio::sync::AcquireError>((running, memory))
        }));
        let room = match futures_util::FutureExt::now_or_never(&mut room) {
            Some(room) => room,
            None => {
                let full = |why| Code::Busy.because(format!("the server is full, and {why}"));
                let _place = (self.queue.try_acquire()).map_err(|_| full("so is its queue"))?;
                (timeout(self.patience, room).await).map_err(|_| full("no room came in time"))?
            }
        };
        let (mut running, mut memory) = room.map_err(|_| stopping())?;
        let seat = |_| Seat {
            _permits: [
                quota.split(1),
                running.split(1),
                memory.split(each as usize),
            ],
        };
        Ok((0..count).map(seat).collect())
    }

    /// Turns away all that wait, and all that come later.
    pub fn close(&self) {
        self.running.close();
        self.memory.close();
    }

    pub fn running(&self) -> usize {
        self.most_running as usize - self.running.available_permits()
    }

    pub fn reserved_bytes(&self) -> usize {
        (self.most_memory as usize - self.memory.available_permits()) << 20
    }

    pub fn waiting(&self) -> usize {
        self.most_waiting as usize - self.queue.available_permits()
    }
}

pub fn stopping() -> Problem {
    Code::Unavailable.because("the server is stopping")
}

fn mib(bytes: u64) -> u32 {
    (bytes >> 20).try_into().unwrap_or(u32::MAX)
}
