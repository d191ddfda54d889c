//! The host's KVM.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use rustix::io::{Errno, retry_on_intr};
use spacelet_error::{During, Error, Result};

use crate::arch::{CpuBaseline, HostCpu, Platform};
use crate::memory::Ram;

/// An open `/dev/kvm`. Cheap to clone; keep one for as long as VMs are being started.
#[derive(Debug, Clone)]
pub struct Hypervisor {
    inner: Arc<Inner>,
    cpu: Arc<HostCpu>,
}

#[derive(Debug)]
struct Inner {
    kvm: Kvm,
    /// KVM switches itself on for its first VM and off after its last, which takes milliseconds.
    /// This VM keeps it on.
    _idle_vm: Option<(VcpuFd, Platform)>,
}

impl Hypervisor {
    /// Opens `/dev/kvm`.
    pub fn open() -> Result<Self> {
        let kvm = Kvm::new().map_err(|error| open_error(error.into()))?;
        let ram = Ram::zeroed(0)?;
        let platform = Platform::new(create_vm(&kvm)?, ram.regions().clone(), ram.reservation())?;
        let vcpu = platform.vm.create_vcpu(0).during("create a vCPU")?;
        let tsc_khz = vcpu.get_tsc_khz().during("read the TSC rate")?;
        Ok(Self {
            cpu: HostCpu::inspect(&kvm, tsc_khz)?.into(),
            inner: Arc::new(Inner {
                kvm,
                _idle_vm: Some((vcpu, platform)),
            }),
        })
    }

    /// Opens `/dev/kvm` and creates no VM, given the [rate](Self::tsc_khz) that only a VM can tell.
    pub fn open_with_tsc_rate(tsc_khz: u32) -> Result<Self> {
        let kvm = Kvm::new().map_err(|error| open_error(error.into()))?;
        let cpu = HostCpu::inspect(&kvm, tsc_khz)?;
        Ok(Self::from_parts(kvm, cpu))
    }

    /// Wraps a `/dev/kvm` from another process, with that process's [`cpu`](Self::cpu). The other
    /// process keeps its own `Hypervisor`, which keeps KVM switched on.
    pub fn from_parts(kvm: Kvm, cpu: HostCpu) -> Self {
        Self {
            cpu: cpu.into(),
            inner: Arc::new(Inner {
                kvm,
                _idle_vm: None,
            }),
        }
    }

    /// With a baseline, the guests that boot see only its features. Fails if this CPU lacks one.
    pub fn with_baseline(mut self, baseline: Option<CpuBaseline>) -> Result<Self> {
        if let Some(baseline) = baseline {
            self.cpu = self.cpu.with_baseline(baseline)?.into();
        }
        Ok(self)
    }

    pub(crate) fn kvm(&self) -> &Kvm {
        &self.inner.kvm
    }

    /// What the host's CPU offers to guests.
    pub fn cpu(&self) -> &HostCpu {
        &self.cpu
    }

    /// The rate of the host's TSC in kHz.
    pub fn tsc_khz(&self) -> u32 {
        self.cpu.tsc_khz()
    }

    /// Whether KVM can give a guest a TSC rate other than the host's.
    pub fn can_scale_tsc(&self) -> bool {
        self.cpu.can_scale_tsc()
    }

    /// Calls `KVM_CREATE_VM` and nothing else, so that it can be timed. Dropping the result ends the VM.
    pub fn create_empty_vm(&self) -> Result<impl Sized + use<>> {
        create_vm(&self.inner.kvm)
    }
}

impl AsFd for Hypervisor {
    #[expect(unsafe_code, reason = "kvm-ioctls gives only a raw descriptor")]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.inner.kvm.as_raw_fd()) }
    }
}

pub(crate) fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    retry_on_intr(|| {
        kvm.create_vm()
            .map_err(|error| Errno::from_raw_os_error(error.errno()))
    })
    .during("create a VM")
}

fn open_error(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => Error::KvmDenied,
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => {
            Error::kvm_unusable("this machine has no KVM")
        }
        _ => Error::io("open /dev/kvm", cause),
    }
}
