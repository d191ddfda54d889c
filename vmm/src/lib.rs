//! Runs untrusted Python, JavaScript and bash in microVMs restored from a snapshot.
//!
//! The upper layer is what most embedders want. A `Template` is a machine with its interpreters
//! already running, and each `Sandbox` is a fresh copy of it in a jailed process:
//!
//! ```no_run
//! # fn main() -> spacelet_vmm::Result<()> {
//! use spacelet_vmm::{Language, Program, Template};
//!
//! let template = Template::open("base")?;
//! let output = template.start()?.run(&Program::code(Language::Python, "print(6 * 7)"))?;
//! assert_eq!(output.stdout, b"42\n");
//! # Ok(())
//! # }
//! ```
//!
//! The lower layer, [`Vm`] and [`Snapshot`], boots, saves and restores any kernel in the calling
//! process. It is the crate `spacelet-machine`, which can be used alone.

mod building;
mod embedded;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod home;
pub mod host;
mod kernel;
mod mount;
mod network;
mod resuming;
mod runtime;
mod sandbox;
mod saving;
mod template;
mod util;

pub use building::{BuildJob, Recipe, mirror_policy, public_policy};
pub use home::Home;
pub use mount::Mount;
pub use sandbox::service::{
    Cell, CellError, CellEvent, CellOutput, CellStatus, Command, Context, ContextConfig,
    ContextInfo, Events, Execution, FileEvent, FileInfo, FileKind, FileReader, FileWriter, Files,
    Process, ProcessEvent, ProcessInfo, ProcessOutput, Rich, Watch,
};
pub use sandbox::{
    Async, Blocking, DownloadLimits, KillHandle, Language, Mode, Outcome, Output, Program, Sandbox,
    SandboxBuilder, Status, Timings, Transfer, Usage,
};
pub use saving::{Saved, Store};
pub use spacelet_error::{Error, Result, SnapshotProblem, StopReason};
pub use spacelet_image::cache::Progress;
pub use spacelet_image::recipe::Instruction;
pub use spacelet_image::source::Mirror;
pub use spacelet_machine::{Attachments, BootConfig, CpuBaseline, Hypervisor, Snapshot, Vm};
pub use spacelet_proxy as proxy;
pub use spacelet_worker::supervisor::{Jail, MountQuota};
pub use template::{
    BUILT_IN_TEMPLATES, CacheBudget, ColdTemplate, Template, TemplateBuilder, TemplateFiles,
    TemplateInfo, Templates, Unused, built_in_recipe,
};
