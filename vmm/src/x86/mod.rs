//! All that is specific to x86-64. Another architecture would supply the same names.

mod boot;
mod cpuid;
mod host;
mod ioapic;
#[cfg(feature = "zygote")]
pub(crate) mod ioctls;
mod layout;
mod mptable;
mod platform;
pub(crate) mod probe;
mod vcpu_state;

pub(crate) use boot::{enter, load};
pub(crate) use host::HostCpu;
pub(crate) use layout::{SERIAL_IRQ, ram_ranges, virtio_at, virtio_slot};
pub(crate) use platform::{Platform, PlatformState};
pub(crate) use vcpu_state::VcpuState;
