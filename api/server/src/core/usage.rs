//! What a key has used since it was made.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::records::VmSize;
use crate::sync::lock;

const GIB: f64 = (1 << 30) as f64;

/// Totals since the key was made. A VM counts by its size, for as long as it is admitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeyUsage {
    /// Single runs, those of batches included.
    pub runs: u64,
    /// Sandboxes that were created, forks included.
    pub sandboxes: u64,
    /// The time of all its VMs, those of builds included, multiplied by their CPUs.
    pub vcpu_seconds: f64,
    /// The same time, multiplied by their GiB of memory.
    pub memory_gib_seconds: f64,
}

/// Stored on disk as users' data: add only optional fields.
#[derive(Serialize, Deserialize)]
pub struct UsageRecord {
    pub key: String,
    pub usage: KeyUsage,
}

impl KeyUsage {
    fn plus(self, other: Self) -> Self {
        Self {
            runs: self.runs + other.runs,
            sandboxes: self.sandboxes + other.sandboxes,
            vcpu_seconds: self.vcpu_seconds + other.vcpu_seconds,
            memory_gib_seconds: self.memory_gib_seconds + other.memory_gib_seconds,
        }
    }

    fn minus(self, other: Self) -> Self {
        Self {
            runs: self.runs.saturating_sub(other.runs),
            sandboxes: self.sandboxes.saturating_sub(other.sandboxes),
            vcpu_seconds: (self.vcpu_seconds - other.vcpu_seconds).max(0.0),
            memory_gib_seconds: (self.memory_gib_seconds - other.memory_gib_seconds).max(0.0),
        }
    }
}

impl From<KeyUsage> for spacelet_cluster::Usage {
    fn from(usage: KeyUsage) -> Self {
        Self {
            runs: usage.runs,
            sandboxes: usage.sandboxes,
            vcpu_seconds: usage.vcpu_seconds,
            memory_gib_seconds: usage.memory_gib_seconds,
        }
    }
}

impl From<spacelet_cluster::Usage> for KeyUsage {
    fn from(usage: spacelet_cluster::Usage) -> Self {
        Self {
            runs: usage.runs,
            sandboxes: usage.sandboxes,
            vcpu_seconds: usage.vcpu_seconds,
            memory_gib_seconds: usage.memory_gib_seconds,
        }
    }
}

pub struct UsageMeter(Mutex<MeterState>);

struct MeterState {
    totals: KeyUsage,
    /// The totals when the server started.
    at_start: KeyUsage,
    /// The totals that have been stored.
    stored: KeyUsage,
    /// What the rest of a cluster has counted, and this server before it started.
    elsewhere: KeyUsage,
    /// The sums of the admitted VMs' sizes.
    cpus: u64,
    memory: u64,
    vm_count: u64,
    updated_at: Instant,
}

/// A VM counts until this is dropped.
pub struct MeterGuard {
    meter: Arc<UsageMeter>,
    size: VmSize,
}

impl UsageMeter {
    pub fn new(stored: KeyUsage) -> Arc<Self> {
        Arc::new(Self(Mutex::new(MeterState {
            totals: stored,
            at_start: stored,
            stored,
            elsewhere: KeyUsage::default(),
            cpus: 0,
            memory: 0,
            vm_count: 0,
            updated_at: Instant::now(),
        })))
    }

    pub fn totals(&self) -> KeyUsage {
        let mut state = lock(&self.0);
        state.advance(Instant::now()).totals.plus(state.elsewhere)
    }

    /// For Prometheus, which would take the small drop of the totals after a crash for a reset to zero.
    pub fn since_start(&self) -> KeyUsage {
        let mut state = lock(&self.0);
        state.advance(Instant::now()).totals.minus(state.at_start)
    }

    /// How many VMs are admitted now.
    pub fn vm_count(&self) -> u64 {
        lock(&self.0).vm_count
    }

    pub fn count_run(&self) {
        lock(&self.0).totals.runs += 1;
    }

    pub(super) fn count_sandbox(&self) {
        lock(&self.0).totals.sandboxes += 1;
    }

    pub(super) fn count_vm(self: &Arc<Self>, size: VmSize) -> MeterGuard {
        lock(&self.0).advance(Instant::now()).add(size);
        MeterGuard {
            meter: self.clone(),
            size,
        }
    }

    /// This server's totals, and what of them has not been stored, if anything.
    pub(super) fn unstored(&self) -> Option<(KeyUsage, KeyUsage)> {
        let mut state = lock(&self.0);
        let totals = state.advance(Instant::now()).totals;
        (totals != state.stored).then(|| (totals, totals.minus(state.stored)))
    }

    /// `totals` include what this server has stored.
    pub(super) fn set_cluster_totals(&self, totals: KeyUsage) {
        let mut state = lock(&self.0);
        state.elsewhere = totals.minus(state.stored);
    }

    pub(super) fn mark_stored(&self, totals: KeyUsage) {
        lock(&self.0).stored = totals;
    }
}

impl MeterState {
    fn advance(&mut self, now: Instant) -> &mut Self {
        let seconds = now.saturating_duration_since(self.updated_at).as_secs_f64();
        self.totals.vcpu_seconds += seconds * self.cpus as f64;
        self.totals.memory_gib_seconds += seconds * self.memory as f64 / GIB;
        self.updated_at = now;
        self
    }

    fn add(&mut self, size: VmSize) {
        self.cpus += u64::from(size.cpus);
        self.memory += size.memory;
        self.vm_count += 1;
    }

    fn remove(&mut self, size: VmSize) {
        self.cpus -= u64::from(size.cpus);
        self.memory -= size.memory;
        self.vm_count -= 1;
    }
}

impl Drop for MeterGuard {
    fn drop(&mut self) {
        lock(&self.meter.0)
            .advance(Instant::now())
            .remove(self.size);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn metrics_start_from_zero_while_the_totals_go_on() {
        let meter = UsageMeter::new(KeyUsage {
            runs: 5,
            ..KeyUsage::default()
        });
        meter.count_run();
        assert_eq!((meter.totals().runs, meter.since_start().runs), (6, 1));
    }

    #[test]
    fn each_vm_counts_by_its_size_for_as_long_as_it_is_admitted() {
        let meter = UsageMeter::new(KeyUsage::default());
        let mut state = lock(&meter.0);
        let start = state.updated_at;
        let after = |seconds| start + Duration::from_secs(seconds);
        let size = |cpus, memory| VmSize {
            cpus,
            memory,
            disk: 0,
        };
        state.advance(after(10)).add(size(2, 1 << 30));
        state.advance(after(11)).add(size(1, 512 << 20));
        state.advance(after(13)).remove(size(2, 1 << 30));
        state.advance(after(15)).remove(size(1, 512 << 20));
        let totals = state.advance(after(99)).totals;
        assert_eq!(
            (totals.vcpu_seconds, totals.memory_gib_seconds),
            (10.0, 5.0)
        );
    }
}
