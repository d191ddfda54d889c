//! Processes, files and contexts, which live in the guest and are reached by id.
//!
//! Each call has a stream of its own, so none waits for another, and the host keeps no state that
//! a copy of the sandbox would need.

mod bundle;
mod cell;
mod cell_event;
mod client;
mod command;
mod context;
mod events;
mod file_info;
mod file_io;
mod files;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod process;
mod rich;
mod version1;
mod watch;

pub use self::cell::{Cell, CellOutput, Execution};
pub use self::cell_event::{CellEvent, CellStatus};
pub use self::command::Command;
pub use self::context::{Context, ContextConfig, ContextInfo};
pub use self::events::Events;
pub use self::file_info::{FileInfo, FileKind};
pub use self::file_io::{FileReader, FileWriter};
pub use self::files::Files;
pub use self::process::{Process, ProcessEvent, ProcessInfo, ProcessOutput};
pub use self::rich::{CellError, Rich};
pub use self::watch::{FileEvent, Watch};
