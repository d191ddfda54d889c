//! What this machine is, and whether sandboxes work on it.

mod clock;
mod description;
mod kvm_record;
mod probe;

pub use self::clock::Clock;
pub use self::description::{Description, describe, meminfo_kib, proc_field};
pub use self::kvm_record::checked_hypervisor;
pub use self::probe::{jail_gaps, try_probe_guest};
