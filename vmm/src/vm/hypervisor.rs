//! The host's KVM.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use rustix::fs::{MemfdFlags, memfd_create};

use super::MIB;
use super::bus::UNEXPECTED_EXIT;
use super::memory::Ram;
use crate::error::{During, Error, Result};
use crate::x86::{HostCpu, Platform, probe};
use crate::{Attachments, BootConfig, StopReason, Vm};

const PROBE_PATIENCE: Duration = Duration::from_secs(60);

/// An open `/dev/kvm`. Cheap to clone; keep one for as long as VMs are being started.
#[derive(Debug, Clone)]
pub struct Hypervisor(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    kvm: Kvm,
    cpu: HostCpu,
    /// KVM switches itself on for its first VM and off after its last, which takes milliseconds.
    _idle_vm: Option<(VcpuFd, Platform)>,
}

impl Hypervisor {
    /// Opens `/dev/kvm`.
    pub fn open() -> Result<Self> {
        let kvm = Kvm::new().map_err(|error| explain_open(error.into()))?;
        let platform = Platform::new(create_vm(&kvm)?, Ram::blank(0)?)?;
        let vcpu = platform.vm().create_vcpu(0).during("create a vCPU")?;
        Ok(Self(Arc::new(Inner {
            cpu: HostCpu::inspect(&kvm, platform.vm(), &vcpu)?,
            kvm,
            _idle_vm: Some((vcpu, platform)),
        })))
    }

    /// Runs a few guest instructions, to see whether this KVM can run Linux. Some, made in
    /// software for machines without hardware virtualization, open well but can't.
    pub fn check(&self) -> Result<()> {
        let config = BootConfig::new(memory_file(&probe::elf(probe::ABILITY))?).memory(2 * MIB);
        let vm = Vm::boot(self, &config, Attachments::new())?;
        let how = match vm.wait_timeout(PROBE_PATIENCE) {
            Some(StopReason::Rebooted) => return Ok(()),
            Some(StopReason::HostFailure(how)) if how.starts_with(UNEXPECTED_EXIT) => how,
            Some(reason @ StopReason::TripleFault) => reason.to_string(),
            // The rest say nothing of KVM, so they are no ground for falling back to a weaker boundary.
            Some(reason) => return Err(io::Error::other(reason)).during("run a trial guest"),
            None => return Err(io::ErrorKind::TimedOut).during("run a trial guest"),
        };
        let why = format!("this machine's KVM cannot run Linux ({how})");
        Err(Error::KvmUnusable { why })
    }

    /// For the zygote, whose supervisor keeps the idle VM.
    #[cfg(feature = "zygote")]
    pub(crate) fn inherit(kvm: Kvm, cpu: HostCpu) -> Self {
        Self(Arc::new(Inner {
            kvm,
            cpu,
            _idle_vm: None,
        }))
    }

    #[cfg(feature = "sandbox")]
    #[expect(unsafe_code, reason = "kvm-ioctls gives only a raw descriptor")]
    pub(crate) fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        use std::os::fd::{AsRawFd, BorrowedFd};
        // SAFETY: the descriptor is open for as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.0.kvm.as_raw_fd()) }
    }

    pub(crate) fn kvm(&self) -> &Kvm {
        &self.0.kvm
    }

    pub(crate) fn cpu(&self) -> &HostCpu {
        &self.0.cpu
    }
}

pub(crate) fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => return result.during("create a VM"),
        }
    }
}

fn explain_open(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => Error::KvmDenied,
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => Error::KvmUnusable {
            why: "this machine has no KVM".into(),
        },
        _ => Error::Io {
            action: "open /dev/kvm".into(),
            cause,
        },
    }
}

/// A nameless file that holds `bytes`.
pub(crate) fn memory_file(bytes: &[u8]) -> Result<File> {
    let create = || -> io::Result<File> {
        let mut file = File::from(memfd_create("spacelet", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        Ok(file)
    };
    create().during("make a file in memory")
}
