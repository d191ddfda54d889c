//! A running sandbox, and the host's end of the guest protocol.
//!
//! From the bottom up: `connection` moves frames, `guest` owns the worker and its control
//! connection, and `call` is the protocol's client. `run`, `upload` and `download` are operations
//! on the control connection, and `service` has the calls that get a stream each. `handle` has
//! [`Sandbox`] itself, and `builder` starts one.

mod builder;
pub(crate) mod call;
mod confined_dir;
mod connection;
mod copying;
pub(crate) mod download;
mod guest;
mod handle;
mod inbound;
mod mode;
mod mounting;
mod pool;
mod program;
mod rewind;
mod run;
pub(crate) mod service;
mod template_build;
mod timeouts;
mod transfer;
mod upload;
mod usage;
mod watchdog;
pub(crate) mod working_sets;

pub use self::builder::SandboxBuilder;
pub use self::download::DownloadLimits;
pub use self::handle::{KillHandle, Sandbox, Timings};
pub use self::mode::{Async, Blocking, Mode};
pub(crate) use self::pool::{Pools, check_pool_size};
pub use self::program::{Language, Outcome, Output, Program, Status};
pub use self::transfer::Transfer;
pub use self::usage::Usage;
