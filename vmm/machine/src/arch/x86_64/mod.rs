//! The x86-64 machine.

mod baseline;
mod boot;
mod cpuid;
mod features;
mod host;
mod ioapic;
pub mod ioctls;
mod layout;
mod mptable;
mod msrs;
mod platform;
mod prefault;
pub mod probe;
mod vcpu_state;

pub use self::baseline::CpuBaseline;
pub(crate) use self::boot::{load_linux, set_boot_registers};
pub use self::host::{GuestCpu, HostCpu, has_nested_paging};
pub use self::layout::page_frame;
pub(crate) use self::layout::{SERIAL_IRQ, guest_ranges, ram_ranges, virtio_at, virtio_slot};
pub(crate) use self::platform::{Platform, PlatformState};
pub(crate) use self::prefault::prefault;
pub use self::vcpu_state::VcpuState;
