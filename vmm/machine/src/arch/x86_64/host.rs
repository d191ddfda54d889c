//! What this machine's CPU offers to guests.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use serde::{Deserialize, Serialize};
use spacelet_error::{During, Error, Result, SnapshotProblem};

use super::baseline::CpuBaseline;
use super::cpuid::{self, Leaf};
use super::{features, msrs};

/// The TSC rate only times the guest's timer interrupts, so a small difference is harmless.
const TSC_TOLERANCE: f64 = 0.02;

/// The CPU as a guest sees it. A guest keeps the CPU that it booted on, through every fork and save.
/// A snapshot stores it, so its fields are part of that format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GuestCpu {
    leaves: Vec<Leaf>,
    tsc_khz: u32,
    pub(super) xsave_size: usize,
}

/// This machine's CPU, and what its KVM can do.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostCpu {
    /// What a guest that boots here sees.
    pub(crate) offered: GuestCpu,
    pub(super) saved_msrs: Vec<u32>,
    can_scale_tsc: bool,
}

/// Whether KVM uses the CPU's nested paging. It reads `/sys`, so call it outside a jail.
pub fn has_nested_paging() -> bool {
    let is_on = |parameter| {
        std::fs::read(format!("/sys/module/{parameter}"))
            .is_ok_and(|value| matches!(value.first(), Some(b'Y' | b'1')))
    };
    is_on("kvm_intel/parameters/ept") || is_on("kvm_amd/parameters/npt")
}

impl HostCpu {
    pub(crate) fn inspect(kvm: &Kvm, tsc_khz: u32) -> Result<Self> {
        if !kvm.check_extension(Cap::TscDeadlineTimer) {
            return Err(Error::kvm_unusable("this KVM has no TSC deadline timer"));
        }
        let supported = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .during("read KVM's CPU features")?;
        let listed_msrs = kvm.get_msr_index_list().during("list KVM's MSRs")?;
        Ok(Self {
            offered: GuestCpu {
                leaves: cpuid::filter_supported(supported.as_slice()),
                tsc_khz,
                xsave_size: kvm.check_extension_int(Cap::Xsave2).max(0) as usize,
            },
            saved_msrs: msrs::to_save(listed_msrs.as_slice()),
            can_scale_tsc: kvm.check_extension(Cap::TscControl),
        })
    }

    /// The same CPU, on which a guest that boots sees only the features of `baseline`.
    pub(crate) fn with_baseline(&self, baseline: CpuBaseline) -> Result<Self> {
        let mut cpu = self.clone();
        cpu.offered.leaves = baseline.apply(&self.offered.leaves)?;
        Ok(cpu)
    }

    /// The rate of the host's TSC in kHz.
    pub fn tsc_khz(&self) -> u32 {
        self.offered.tsc_khz
    }

    /// Whether KVM can give a guest a TSC rate other than the host's.
    pub fn can_scale_tsc(&self) -> bool {
        self.can_scale_tsc
    }

    /// Gives `vcpu`, number `id` of `count`, the CPUID and TSC rate of `guest`. This must precede
    /// setting any other state of the vCPU.
    pub(crate) fn configure_vcpu(
        &self,
        guest: &GuestCpu,
        vcpu: &VcpuFd,
        id: u8,
        count: u8,
    ) -> Result<()> {
        let leaves = CpuId::from_entries(&cpuid::for_vcpu(&guest.leaves, id.into(), count.into()))
            .map_err(|_| Error::invalid("the CPU description", "has too many leaves"))?;
        vcpu.set_cpuid2(&leaves).during("set a vCPU's features")?;
        // Without scaling, KVM would refuse a lower rate, and reach a higher one by jumps at each exit.
        if self.can_scale_tsc && guest.tsc_khz != self.offered.tsc_khz {
            vcpu.set_tsc_khz(guest.tsc_khz)
                .during(format_args!("scale the TSC to {} kHz", guest.tsc_khz))?;
        }
        Ok(())
    }

    /// Checks that a guest which started on `origin` can go on here, if its kernel is built without
    /// CPU mitigations, as Spacelet's is.
    pub fn check_compatible(&self, origin: &GuestCpu) -> Result<(), SnapshotProblem> {
        if let Some(missing) = features::first_missing(&origin.leaves, &self.offered.leaves) {
            return Err(SnapshotProblem::Cpu(missing));
        }
        let difference = (f64::from(origin.tsc_khz) / f64::from(self.tsc_khz()) - 1.0).abs();
        if difference > TSC_TOLERANCE && !self.can_scale_tsc {
            return Err(SnapshotProblem::Cpu(format!(
                "TSC scaling, or a TSC rate near {} kHz",
                origin.tsc_khz
            )));
        }
        Ok(())
    }

    /// As [`check_compatible`](Self::check_compatible), for a guest with any kernel.
    pub(crate) fn check_compatible_for_any_kernel(
        &self,
        origin: &GuestCpu,
    ) -> Result<(), SnapshotProblem> {
        self.check_compatible(origin)?;
        match features::first_missing_mitigation(&origin.leaves, &self.offered.leaves) {
            Some(missing) => Err(SnapshotProblem::Cpu(missing)),
            None => Ok(()),
        }
    }

    /// A cache key, which is equal only for CPUs that can restore each other's guests.
    pub fn fingerprint(&self) -> Vec<u8> {
        features::identity(&self.offered.leaves)
            .into_iter()
            .chain([self.rate_band()])
            .flat_map(u32::to_le_bytes)
            .collect()
    }

    /// As [`fingerprint`](Self::fingerprint), but it leaves out the differences that don't matter to
    /// Spacelet's own kernel, such as the model.
    pub fn class(&self) -> Vec<u8> {
        features::portable_identity(&self.offered.leaves)
            .into_iter()
            .chain((!self.can_scale_tsc).then(|| self.rate_band()))
            .flat_map(u32::to_le_bytes)
            .collect()
    }

    fn rate_band(&self) -> u32 {
        f64::from(self.offered.tsc_khz)
            .log(1.0 + TSC_TOLERANCE)
            .floor() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guest(tsc_khz: u32) -> GuestCpu {
        GuestCpu {
            leaves: Vec::new(),
            tsc_khz,
            xsave_size: 0,
        }
    }

    fn host(tsc_khz: u32, can_scale_tsc: bool) -> HostCpu {
        HostCpu {
            offered: guest(tsc_khz),
            saved_msrs: Vec::new(),
            can_scale_tsc,
        }
    }

    #[test]
    fn without_scaling_only_a_slightly_different_tsc_rate_is_tolerated() {
        let origin = guest(2_593_900);
        assert_eq!(host(2_600_000, false).check_compatible(&origin), Ok(()));
        let lacking = "TSC scaling, or a TSC rate near 2593900 kHz";
        assert_eq!(
            host(1_000_000, false).check_compatible(&origin),
            Err(SnapshotProblem::Cpu(lacking.into()))
        );
    }

    #[test]
    fn with_scaling_any_tsc_rate_is_tolerated() {
        for tsc_khz in [1_000_000, 4_000_000] {
            let result = host(tsc_khz, true).check_compatible(&guest(2_600_000));
            assert_eq!(result, Ok(()));
        }
    }
}
