//! The KVM ioctls that this crate makes, for seccomp filters.

use kvm_bindings::*;
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE, ioctl_expr};

const fn no_argument(number: u32) -> u64 {
    ioctl_expr(_IOC_NONE, KVMIO, number, 0)
}

const fn get<T>(number: u32) -> u64 {
    ioctl_expr(_IOC_READ, KVMIO, number, size_of::<T>() as u32)
}

const fn set<T>(number: u32) -> u64 {
    ioctl_expr(_IOC_WRITE, KVMIO, number, size_of::<T>() as u32)
}

/// `KVM_RUN`.
pub const RUN: u64 = no_argument(0x80);
/// `KVM_SIGNAL_MSI`.
pub const SIGNAL_MSI: u64 = set::<kvm_msi>(0xa5);
pub(crate) const SET_SIGNAL_MASK: u64 = set::<kvm_signal_mask>(0x8b);
/// `KVM_PRE_FAULT_MEMORY`.
pub const PRE_FAULT_MEMORY: u64 =
    get::<kvm_pre_fault_memory>(0xd5) | set::<kvm_pre_fault_memory>(0xd5);

/// The ioctls that create a VM, which a process can give up before its guest runs.
pub const CREATE_VM: [u64; 5] = [
    no_argument(0x01), // CREATE_VM
    no_argument(0x41), // CREATE_VCPU
    no_argument(0xa2), // SET_TSC_KHZ
    set::<kvm_userspace_memory_region>(0x46),
    set::<kvm_enable_cap>(0xa3),
];

/// All other ioctls, with the most frequent first.
pub const OPERATE_VM: [u64; 29] = [
    PRE_FAULT_MEMORY,
    RUN,
    SIGNAL_MSI,
    no_argument(0x04), // GET_VCPU_MMAP_SIZE
    no_argument(0x47), // SET_TSS_ADDR
    set::<u64>(0x48),  // SET_IDENTITY_MAP_ADDR
    no_argument(0xad), // KVMCLOCK_CTRL
    SET_SIGNAL_MASK,
    set::<kvm_cpuid2>(0x90),
    set::<kvm_clock_data>(0x7b),
    get::<kvm_clock_data>(0x7c),
    get::<kvm_regs>(0x81),
    set::<kvm_regs>(0x82),
    get::<kvm_sregs>(0x83),
    set::<kvm_sregs>(0x84),
    get::<kvm_msrs>(0x88) | set::<kvm_msrs>(0x88),
    set::<kvm_msrs>(0x89),
    get::<kvm_lapic_state>(0x8e),
    set::<kvm_lapic_state>(0x8f),
    get::<kvm_mp_state>(0x98),
    set::<kvm_mp_state>(0x99),
    get::<kvm_vcpu_events>(0x9f),
    set::<kvm_vcpu_events>(0xa0),
    get::<kvm_debugregs>(0xa1),
    set::<kvm_debugregs>(0xa2),
    get::<kvm_xsave>(0xcf), // GET_XSAVE2
    set::<kvm_xsave>(0xa5),
    get::<kvm_xcrs>(0xa6),
    set::<kvm_xcrs>(0xa7),
];
