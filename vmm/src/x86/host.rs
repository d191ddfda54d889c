//! What this machine's CPU offers to guests.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::cpuid::{self, Leaf};
use crate::error::{During, Error, Result, SnapshotProblem};

/// The TSC rate only times the guest's timer interrupts, so a small difference is harmless.
const TSC_TOLERANCE: f64 = 0.02;

/// The CPU as guests see it. A snapshot stores the one that it was taken on, so its fields are part
/// of that format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct HostCpu {
    leaves: Vec<Leaf>,
    tsc_khz: u32,
    pub(super) xsave_size: usize,
}

impl HostCpu {
    pub(crate) fn inspect(kvm: &Kvm, vm: &VmFd, vcpu: &VcpuFd) -> Result<Self> {
        if !kvm.check_extension(Cap::TscDeadlineTimer) {
            return Err(Error::KvmUnusable {
                why: "this KVM has no TSC deadline timer".into(),
            });
        }
        let supported = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .during("read KVM's CPU features")?;
        Ok(Self {
            leaves: cpuid::offered(supported.as_slice()),
            tsc_khz: vcpu.get_tsc_khz().during("read the TSC rate")?,
            xsave_size: vm.check_extension_int(Cap::Xsave2).max(0) as usize,
        })
    }

    /// Tells vCPU `id` of `count` that it is this CPU. It comes before any other vCPU state.
    pub(crate) fn present(&self, vcpu: &VcpuFd, id: u8, count: u8) -> Result<()> {
        let leaves = CpuId::from_entries(&cpuid::for_vcpu(&self.leaves, id, count))
            .map_err(|_| Error::invalid("the CPU description", "has too many leaves"))?;
        vcpu.set_cpuid2(&leaves).during("set a vCPU's features")
    }

    /// Checks that a guest which started on `origin` can go on here.
    pub(crate) fn can_stand_in_for(&self, origin: &Self) -> Result<(), SnapshotProblem> {
        if let Some(missing) = cpuid::first_missing(&origin.leaves, &self.leaves) {
            return Err(SnapshotProblem::Cpu(missing));
        }
        if (f64::from(origin.tsc_khz) / f64::from(self.tsc_khz) - 1.0).abs() > TSC_TOLERANCE {
            let rate = format!("a TSC rate near {} kHz", origin.tsc_khz);
            return Err(SnapshotProblem::Cpu(rate));
        }
        Ok(())
    }

    /// Equal only for CPUs that can stand in for each other.
    #[cfg(feature = "sandbox")]
    pub(crate) fn fingerprint(&self) -> Vec<u8> {
        let rate_band = f64::from(self.tsc_khz).log(1.0 + TSC_TOLERANCE).floor() as u32;
        let words = cpuid::identity(&self.leaves).into_iter();
        words
            .chain([rate_band])
            .flat_map(u32::to_le_bytes)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slightly_different_tsc_rate_is_tolerated() {
        let at = |tsc_khz| HostCpu {
            leaves: Vec::new(),
            tsc_khz,
            xsave_size: 0,
        };
        assert_eq!(at(2_600_000).can_stand_in_for(&at(2_593_900)), Ok(()));
        assert_eq!(
            at(1_000_000).can_stand_in_for(&at(2_600_000)),
            Err(SnapshotProblem::Cpu("a TSC rate near 2600000 kHz".into()))
        );
    }
}
