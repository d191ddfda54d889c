//! Lets sandboxes start while there is room, and has a bounded number wait their turn.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::config::Limits;
use super::disk_ledger::{DiskLedger, DiskRequest, DiskUse, Reservation};
use super::templates::Shape;
use super::{Code, Key, Problem, Result};

pub struct Admission {
    running: Arc<Semaphore>,
    most_running: u32,
    /// In MiB.
    memory: Arc<Semaphore>,
    most_memory: u32,
    pub disk: Arc<DiskLedger>,
    queue: Semaphore,
    most_waiting: u32,
    patience: Duration,
}

/// The room for one sandbox, until it is dropped.
pub struct Seat {
    _permits: [Option<OwnedSemaphorePermit>; 3],
    pub disk: Reservation,
}

/// Why a VM is admitted, which decides how it counts against the disk.
#[derive(Clone, Copy)]
pub enum Start {
    New,
    /// Its own saves, of this many bytes, don't stand in its way.
    Resume {
        saved_bytes: u64,
    },
    /// It was admitted before the server stopped.
    AfterStop,
}

impl Admission {
    pub fn new(limits: &Limits) -> Self {
        let (most_running, most_memory) = (limits.running.get(), mib(limits.memory()));
        Self {
            running: Arc::new(Semaphore::new(most_running as usize)),
            most_running,
            memory: Arc::new(Semaphore::new(most_memory as usize)),
            most_memory,
            disk: DiskLedger::new(limits.disk.map(|size| size.0)),
            queue: Semaphore::new(limits.queue as usize),
            most_waiting: limits.queue,
            patience: limits.queue_wait.0,
        }
    }

    pub async fn admit_one(&self, key: &Key, shape: Shape, start: Start) -> Result<Seat> {
        let mut seats = self.admit(key, 1, shape, start).await?;
        seats.pop().ok_or_else(stopping)
    }

    /// Seats for all of `count` sandboxes of this size, or for none.
    pub async fn admit(
        &self,
        key: &Key,
        count: u32,
        shape: Shape,
        start: Start,
    ) -> Result<Vec<Seat>> {
        let each = mib(shape.memory);
        let total = each.saturating_mul(count);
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
        let mut request = disk_request(key, count, shape);
        if let Start::Resume { saved_bytes } = start {
            request.credit.stored = saved_bytes;
        }
        let room = async {
            let disk = match start {
                Start::AfterStop => self.disk.overdraw(request.clone()),
                Start::New | Start::Resume { .. } => self.disk.reserve(request.clone()).await?,
            };
            let running = self.running.clone().acquire_many_owned(count).await;
            let memory = self.memory.clone().acquire_many_owned(total).await;
            let permits = running.ok().zip(memory.ok()).ok_or_else(stopping)?;
            Ok((disk, permits))
        };
        let (mut disk, (mut running, mut memory)) = self.queue_for(room, &request).await?;
        let seat = |_| Seat {
            _permits: [
                quota.split(1),
                running.split(1),
                memory.split(each as usize),
            ],
            disk: disk.split(request.bytes_each),
        };
        Ok((0..count).map(seat).collect())
    }

    /// Room on the disk for a snapshot of one of the key's running sandboxes, while it is taken.
    pub async fn admit_snapshot(&self, key: &Key, shape: Shape) -> Result<Reservation> {
        let mut request = disk_request(key, 1, shape);
        request.credit.reserved = request.bytes_each;
        let room = self.disk.reserve(request.clone());
        self.queue_for(room, &request).await
    }

    /// Whether `count` VMs of the key's would fit once the others have ended, if its saves took
    /// `freed_bytes` less.
    pub fn could_have_disk(&self, key: &Key, count: u32, shape: Shape, freed_bytes: u64) -> bool {
        let mut request = disk_request(key, count, shape);
        request.credit.stored = freed_bytes;
        self.disk.could_admit(&request)
    }

    /// Counts `bytes` against the key's later requests, whether or not they fit.
    pub fn reserve_now(&self, key: &Key, bytes: u64) -> Reservation {
        self.disk.overdraw(DiskRequest {
            key: key.id().into(),
            quota: None,
            count: 1,
            bytes_each: bytes,
            credit: DiskUse::default(),
        })
    }

    /// Takes a place in the queue, unless `room` is there at once.
    async fn queue_for<T>(
        &self,
        room: impl Future<Output = Result<T>>,
        request: &DiskRequest,
    ) -> Result<T> {
        let waited = {
            let mut room = std::pin::pin!(tokio::task::unconstrained(room));
            if let Some(room) = futures_util::FutureExt::now_or_never(&mut room) {
                return room;
            }
            match self.queue.try_acquire() {
                Ok(_place) => {
                    (timeout(self.patience, room).await).map_err(|_| "no room came in time")
                }
                Err(_) => Err("so is its queue"),
            }
        };
        waited.map_err(|why| {
            let full = || Code::Busy.because(format!("the server is full, and {why}"));
            self.disk.shortage(request).unwrap_or_else(full)
        })?
    }

    /// Turns away all that wait, and all that come later.
    pub fn close(&self) {
        self.running.close();
        self.memory.close();
        self.disk.close();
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

/// A sandbox can fill its disk, and a pause then adds its memory.
fn disk_request(key: &Key, count: u32, shape: Shape) -> DiskRequest {
    DiskRequest {
        key: key.id().into(),
        quota: key.profile.settings.disk.map(|size| size.0),
        count,
        bytes_each: shape.disk + shape.memory,
        credit: DiskUse::default(),
    }
}

fn mib(bytes: u64) -> u32 {
    (bytes >> 20).try_into().unwrap_or(u32::MAX)
}
