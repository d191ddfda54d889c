//! What this machine is, and whether sandboxes work on it.

mod clock;
mod description;
mod trial;

pub use self::clock::Clock;
pub use self::description::{Description, describe, meminfo_kib, proc_field};
pub use self::trial::{jail_gaps, try_probe_guest};
