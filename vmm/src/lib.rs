//! Runs untrusted Python, JavaScript and bash in microVMs restored from a snapshot.
//!
//! The upper layer is what most embedders want. A `Template` is a machine with its interpreters
//! already running, and each `Sandbox` is a fresh copy of it in a jailed process:
//!
//! ```no_run
//! # #[cfg(feature = "sandbox")]
//! # fn main() -> spacelet_vmm::Result<()> {
//! use spacelet_vmm::{Language, Program, Template};
//!
//! let template = Template::open("base")?;
//! let output = template.start()?.run(&Program::code(Language::Python, "print(6 * 7)"))?;
//! assert_eq!(output.stdout, b"42\n");
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "sandbox"))]
//! # fn main() {}
//! ```
//!
//! The lower layer, [`Vm`] and [`Snapshot`], boots, saves and restores any kernel in the calling
//! process. With default features off, only that is built.

#[cfg(feature = "sandbox")]
mod building;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod internal;
#[cfg(feature = "sandbox")]
mod network;
#[cfg(feature = "sandbox")]
mod sandbox;
#[cfg(feature = "sandbox")]
mod saving;
mod snapshot;
#[cfg(feature = "sandbox")]
mod supervisor;
#[cfg(feature = "sandbox")]
mod template;
#[cfg(feature = "sandbox")]
mod trial;
mod util;
mod vm;
#[cfg(any(feature = "sandbox", feature = "zygote"))]
mod wire;
mod x86;
#[cfg(feature = "zygote")]
mod zygote;

#[cfg(feature = "sandbox")]
pub use building::Recipe;
pub use error::{Error, Result, SnapshotProblem};
#[cfg(feature = "sandbox")]
pub use sandbox::service::{
    Cell, CellError, CellEvent, CellOutput, CellStatus, Command, Context, ContextConfig,
    ContextInfo, Events, Execution, FileEvent, FileInfo, FileKind, FileReader, FileWriter, Files,
    Process, ProcessEvent, ProcessInfo, ProcessOutput, Rich, Watch,
};
#[cfg(feature = "sandbox")]
pub use sandbox::{
    Async, Blocking, DownloadLimits, KillHandle, Language, Mode, Outcome, Output, Program, Sandbox,
    SandboxBuilder, Status, Timings, Transfer, Usage,
};
#[cfg(feature = "sandbox")]
pub use saving::{Saved, Store};
pub use snapshot::Snapshot;
#[cfg(feature = "sandbox")]
pub use spacelet_image::cache::Progress;
#[cfg(feature = "sandbox")]
pub use spacelet_proxy as proxy;
#[cfg(feature = "sandbox")]
pub use supervisor::Jail;
#[cfg(feature = "sandbox")]
pub use template::{Template, TemplateBuilder, TemplateInfo, Templates, Unused};
pub use vm::{Attachments, BootConfig, Hypervisor, StopReason, Vm};
#[cfg(feature = "zygote")]
#[doc(hidden)]
pub use zygote::main as zygote_main;
