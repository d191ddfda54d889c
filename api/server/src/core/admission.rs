//! Admission control: a VM starts when it fits the limits, and a bounded queue holds the others.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::disk_ledger::{DiskLedger, DiskRequest, DiskUse, Reservation};
use super::keys::Key;
use super::records::VmSize;
use super::usage::MeterGuard;
use crate::config::Limits;
use crate::{Code, Problem, Result};

pub struct Admission {
    running: Arc<Semaphore>,
    max_running: u32,
    /// One permit for each MiB.
    memory: Arc<Semaphore>,
    max_memory_mib: u32,
    pub disk: Arc<DiskLedger>,
    queue: Semaphore,
    max_waiting: u32,
    pub queue_timeout: Duration,
    /// Notified when VMs have been admitted.
    pub room_taken: Notify,
}

/// What the limits on count and memory leave free.
#[derive(Clone, Copy)]
pub struct Room {
    pub count: usize,
    pub memory: u64,
}

impl Room {
    /// Takes the room for one VM with this much memory. Returns whether there was any.
    pub fn take(&mut self, memory: u64) -> bool {
        let fits = self.count > 0 && self.memory >= memory;
        if fits {
            self.count -= 1;
            self.memory -= memory;
        }
        fits
    }
}

/// One VM's share of the limits on count, memory and disk. Dropping it frees that share.
pub struct VmPermit {
    _permits: [Option<OwnedSemaphorePermit>; 3],
    pub disk: Reservation,
    _meter: MeterGuard,
}

/// Why a VM is admitted, which decides how it counts against the disk.
#[derive(Clone, Copy)]
pub enum StartKind {
    New,
    /// The sandbox's own saves, of this many bytes, don't count against it.
    Resume {
        saved_bytes: u64,
    },
    /// The sandbox was admitted before the server stopped, so the disk limit doesn't apply.
    AfterRestart,
}

impl Admission {
    pub fn new(limits: &Limits) -> Arc<Self> {
        let max_running = limits.running.get();
        let max_memory_mib = mib(limits.memory());
        Arc::new(Self {
            running: Arc::new(Semaphore::new(max_running as usize)),
            max_running,
            memory: Arc::new(Semaphore::new(max_memory_mib as usize)),
            max_memory_mib,
            disk: DiskLedger::new(limits.disk.map(|size| size.0)),
            queue: Semaphore::new(limits.queue as usize),
            max_waiting: limits.queue,
            queue_timeout: limits.queue_wait.0,
            room_taken: Notify::new(),
        })
    }

    pub async fn admit_one(&self, key: &Key, size: VmSize, kind: StartKind) -> Result<VmPermit> {
        Ok(self.admit(key, 1, size, kind).await?.remove(0))
    }

    /// Admits all of `count` VMs of this size, or none.
    pub async fn admit(
        &self,
        key: &Key,
        count: u32,
        size: VmSize,
        kind: StartKind,
    ) -> Result<Vec<VmPermit>> {
        let mib_each = mib(size.memory);
        let total_mib = mib_each.saturating_mul(count);
        let allowed = key.profile.max_running();
        let max_running = self.max_running.min(allowed);
        if count > max_running || total_mib > self.max_memory_mib {
            return Err(Code::Forbidden.because(format_args!(
                "{count} × {mib_each} MiB is over the limit of {max_running} running sandboxes and {} MiB", self.max_memory_mib
            )));
        }
        let mut quota = key
            .running_quota
            .clone()
            .try_acquire_many_owned(count)
            .ok()
            .filter(|_| {
                key.running_quota.available_permits() as u64 >= key.vms_elsewhere.load(SeqCst)
            })
            .ok_or_else(|| {
                Code::Busy.because(format!("this key may run {allowed} sandboxes at once"))
            })?;
        let saved_bytes = match kind {
            StartKind::Resume { saved_bytes } => saved_bytes,
            StartKind::New | StartKind::AfterRestart => 0,
        };
        let request = disk_request(key, count, size, saved_bytes);
        let acquire = async {
            let disk = match kind {
                StartKind::AfterRestart => self.disk.reserve_unchecked(request.clone()),
                StartKind::New | StartKind::Resume { .. } => {
                    self.disk.reserve(request.clone()).await?
                }
            };
            let closed = |_| Problem::server_stopping();
            let running = self
                .running
                .clone()
                .acquire_many_owned(count)
                .await
                .map_err(closed)?;
            let memory = self
                .memory
                .clone()
                .acquire_many_owned(total_mib)
                .await
                .map_err(closed)?;
            Ok((disk, running, memory))
        };
        let (mut disk, mut running, mut memory) = self.queue_for(acquire, &request).await?;
        self.room_taken.notify_one();
        Ok((0..count)
            .map(|_| VmPermit {
                _permits: [
                    quota.split(1),
                    running.split(1),
                    memory.split(mib_each as usize),
                ],
                disk: disk.split(request.bytes_each),
                _meter: key.usage.count_vm(size),
            })
            .collect())
    }

    /// Reserves disk space while a snapshot of one of the key's running sandboxes is taken.
    pub async fn admit_snapshot(&self, key: &Key, size: VmSize) -> Result<Reservation> {
        let mut request = disk_request(key, 1, size, 0);
        request.credit.reserved = request.bytes_each;
        self.queue_for(self.disk.reserve(request.clone()), &request)
            .await
    }

    /// Whether `count` VMs would fit on the disk once all others have ended, if the key's saves took
    /// `freed_bytes` less.
    pub fn could_have_disk(&self, key: &Key, count: u32, size: VmSize, freed_bytes: u64) -> bool {
        self.disk
            .could_admit(&disk_request(key, count, size, freed_bytes))
    }

    /// Whether `count` VMs would get their disk space without a wait.
    pub fn has_disk(&self, key: &Key, count: u32, size: VmSize) -> bool {
        let request = disk_request(key, count, size, 0);
        self.disk.shortage(&request).is_none()
    }

    /// Counts `bytes` against the key's later requests, whether or not they fit.
    pub fn reserve_unchecked(&self, key: &Key, bytes: u64) -> Reservation {
        self.disk.reserve_unchecked(DiskRequest {
            key: key.id().into(),
            quota: None,
            count: 1,
            bytes_each: bytes,
            credit: DiskUse::default(),
        })
    }

    /// Awaits `room`, and takes a slot in the queue unless it is ready at once.
    async fn queue_for<T>(
        &self,
        acquire: impl Future<Output = Result<T>>,
        request: &DiskRequest,
    ) -> Result<T> {
        let cause = {
            // Unconstrained, or tokio's task budget could make free permits look unavailable.
            let mut acquire = std::pin::pin!(tokio::task::unconstrained(acquire));
            if let Some(admitted) = acquire.as_mut().now_or_never() {
                return admitted;
            }
            if let Ok(_slot) = self.queue.try_acquire() {
                match timeout(self.queue_timeout, acquire).await {
                    Ok(admitted) => return admitted,
                    Err(_) => "no room came in time",
                }
            } else {
                "so is its queue"
            }
        };
        let full = || Code::Busy.because(format!("the server is full, and {cause}"));
        Err(self.disk.shortage(request).unwrap_or_else(full))
    }

    /// Refuses the waiting requests, and all later ones.
    pub fn close(&self) {
        self.running.close();
        self.memory.close();
        self.disk.close();
    }

    /// There is none once admission is closed.
    pub fn free_room(&self) -> Room {
        let is_open = !self.running.is_closed();
        Room {
            count: if is_open {
                self.running.available_permits()
            } else {
                0
            },
            memory: (self.memory.available_permits() as u64) << 20,
        }
    }

    /// Whether a VM with this much memory would be admitted without a wait, as far as these limits go.
    pub fn has_room(&self, memory: u64) -> bool {
        self.free_room().take(memory)
    }

    pub fn running(&self) -> usize {
        self.max_running as usize - self.running.available_permits()
    }

    pub fn reserved_memory_bytes(&self) -> usize {
        (self.max_memory_mib as usize - self.memory.available_permits()) << 20
    }

    /// From 0 to 1.
    pub fn utilization(&self) -> f64 {
        let memory =
            (self.reserved_memory_bytes() >> 20) as f64 / f64::from(self.max_memory_mib.max(1));
        memory.max(self.running() as f64 / f64::from(self.max_running))
    }

    pub fn waiting(&self) -> usize {
        self.max_waiting as usize - self.queue.available_permits()
    }
}

/// A sandbox can fill its disk, and a pause then adds its memory.
/// `stored_credit` bytes of the key's saves don't count against the request.
fn disk_request(key: &Key, count: u32, size: VmSize, stored_credit: u64) -> DiskRequest {
    DiskRequest {
        key: key.id().into(),
        quota: key.profile.settings.disk.map(|size| size.0),
        count,
        bytes_each: size.disk + size.memory,
        credit: DiskUse {
            stored: stored_credit,
            reserved: 0,
        },
    }
}

fn mib(bytes: u64) -> u32 {
    (bytes >> 20).try_into().unwrap_or(u32::MAX)
}
