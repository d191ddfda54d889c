//! Hooks into the threads of a running VM.

use kvm_ioctls::VcpuFd;
use spacelet_devices::Block;
use spacelet_error::{Result, StopReason};

use crate::memory::Ram;

/// The work of one of a VM's threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ThreadRole {
    /// Runs a vCPU.
    Vcpu,
    /// Serves the vsock.
    Vsock,
    /// Serves the disks. It is a thread of its own, so that a slow disk can't hold up the vsock.
    Disks,
}

/// Callbacks for a VM's events. Each runs on the thread where the event occurred.
pub trait Observer: Send + Sync {
    /// A thread is about to do its first work for the guest. An error ends the guest.
    fn before_first_work(&self, _role: ThreadRole) -> Result<()> {
        Ok(())
    }
    /// The guest has caused its first exit, which has been handled.
    fn after_first_exit(&self, _vcpu: &VcpuFd, _ram: &Ram) {}
    /// The guest has ended, though its other threads may still run.
    fn stopped(&self, _reason: &StopReason, _console: &dyn Fn() -> String, _disk: Option<&Block>) {}
}

impl Observer for () {}
