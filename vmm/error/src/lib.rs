//! The error type of `spacelet-machine`, `spacelet-worker` and `spacelet-vmm`. The three share one
//! type, so that a program matches a `Vm`'s errors and a `Sandbox`'s alike, as `spacelet_vmm::Error`.

mod error;
#[cfg(feature = "image")]
mod image;
mod poison;
mod stop;
mod text;

pub use error::{During, Error, Result, SnapshotProblem};
pub use poison::lock;
pub use stop::StopReason;
pub use text::{printable, printable_lines};
