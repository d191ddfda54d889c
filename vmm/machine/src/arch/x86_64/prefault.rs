//! `KVM_PRE_FAULT_MEMORY`, which Linux has from 6.11 on, and only with nested paging.
#![expect(unsafe_code, reason = "kvm-ioctls has no wrapper for this call")]

use std::io;

use kvm_bindings::kvm_pre_fault_memory;
use kvm_ioctls::VcpuFd;
use vm_memory::GuestAddress;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

use super::ioctls::PRE_FAULT_MEMORY;

/// Maps RAM as if the guest had read it. A page that the host has writable is mapped writable.
pub(crate) fn prefault(vcpu: &VcpuFd, start: GuestAddress, size: u64) -> io::Result<()> {
    let mut range = kvm_pre_fault_memory {
        gpa: start.0,
        size,
        ..kvm_pre_fault_memory::default()
    };
    // SAFETY: the call reads and updates just this structure.
    match unsafe { ioctl_with_mut_ref(vcpu, PRE_FAULT_MEMORY, &mut range) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
