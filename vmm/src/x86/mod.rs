//! All that is specific to x86-64. Another architecture would supply the same names.

mod boot;
mod cpuid;
mod features;
mod host;
mod ioapic;
#[cfg(feature = "zygote")]
pub(crate) mod ioctls;
mod layout;
mod mptable;
mod msrs;
mod platform;
#[cfg(feature = "zygote")]
mod prefault;
pub(crate) mod probe;
mod vcpu_state;

pub(crate) use boot::{enter, load};
pub(crate) use host::{GuestCpu, HostCpu};
pub(crate) use layout::{SERIAL_IRQ, guest_spans, ram_ranges, virtio_at, virtio_slot};
pub(crate) use platform::{Platform, PlatformState};
#[cfg(feature = "zygote")]
pub(crate) use prefault::prefault;
pub(crate) use vcpu_state::VcpuState;
