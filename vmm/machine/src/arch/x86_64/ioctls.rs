//! The KVM calls that a worker makes, for its seccomp filters.

use kvm_bindings::*;
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE, ioctl_expr};

const fn plain(number: u32) -> u64 {
    ioctl_expr(_IOC_NONE, KVMIO, number, 0)
}

const fn get<T>(number: u32) -> u64 {
    ioctl_expr(_IOC_READ, KVMIO, number, size_of::<T>() as u32)
}

const fn set<T>(number: u32) -> u64 {
    ioctl_expr(_IOC_WRITE, KVMIO, number, size_of::<T>() as u32)
}

/// `KVM_RUN`.
pub const RUN: u64 = plain(0x80);
/// `KVM_SIGNAL_MSI`.
pub const SIGNAL_MSI: u64 = set::<kvm_msi>(0xa5);
/// `KVM_PRE_FAULT_MEMORY`.
pub const PRE_FAULT_MEMORY: u64 =
    get::<kvm_pre_fault_memory>(0xd5) | set::<kvm_pre_fault_memory>(0xd5);

/// Those that set up a VM, which a worker gives up before its guest runs.
pub const CREATING: [u64; 5] = [
    plain(0x01), // CREATE_VM
    plain(0x41), // CREATE_VCPU
    plain(0xa2), // SET_TSC_KHZ
    set::<kvm_userspace_memory_region>(0x46),
    set::<kvm_enable_cap>(0xa3),
];

/// The rest, with the most frequent first.
pub const OPERATING: [u64; 29] = [
    PRE_FAULT_MEMORY,
    RUN,
    SIGNAL_MSI,
    plain(0x04),      // GET_VCPU_MMAP_SIZE
    plain(0x47),      // SET_TSS_ADDR
    set::<u64>(0x48), // SET_IDENTITY_MAP_ADDR
    plain(0xad),      // KVMCLOCK_CTRL
    set::<kvm_signal_mask>(0x8b),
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
