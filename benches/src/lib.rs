//! The measurements behind `spacelet bench`. They go through the same calls as `spacelet run`.

mod report;
mod restore;

pub use report::{Clock, Guest, Report, Run, Summary};
pub use restore::{Counts, Error, linux, probe};
