//! The measurements behind `spacelet bench`. They go through the same calls as `spacelet run`,
//! and can interleave their samples with Firecracker's. A [`Report`] holds the raw samples, and
//! gives them as tables, JSON, CSV or a plot.

mod bench;
mod contender;
mod density;
mod error;
mod exits;
mod firecracker;
mod fork;
mod host;
mod io;
mod jobs;
mod mount;
mod processes;
mod report;
mod restore;
mod samples;
mod server;
mod soak;
mod spacelet;
mod staging;
mod watchdog;

pub use bench::Setup;
pub use density::{Density, density};
pub use error::Error;
pub use fork::{Forks, fork};
pub use host::describe;
pub use io::io;
pub use mount::mount;
pub use report::Report;
pub use restore::{Part, Plan, restore};
pub use samples::{Guest, Series};
pub use soak::soak;
pub use watchdog::STALLED_STATUS;
