//! The measurements behind `spacelet bench`. They go through the same calls as `spacelet run`.

mod bench;
mod contender;
mod density;
mod error;
mod firecracker;
mod fork;
mod host;
mod io;
mod jobs;
mod ours;
mod report;
mod restore;
mod samples;
mod soak;
mod stage;

pub use bench::Setup;
pub use density::density;
pub use error::Error;
pub use fork::{Forks, fork};
pub use host::describe;
pub use io::io;
pub use report::Report;
pub use restore::{Part, Plan, restore};
pub use samples::{Guest, Series};
pub use soak::soak;
pub use spacelet_vmm::host::Clock;

// Only until `api/` imports it from there.
