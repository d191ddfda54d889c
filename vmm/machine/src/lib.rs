#![doc = include_str!("../README.md")]

pub mod arch;
pub mod config;
mod hypervisor;
pub mod memory;
pub mod pages;
pub mod snapshot;
pub mod vm;

pub use config::BootConfig;
pub use hypervisor::Hypervisor;
pub use snapshot::Snapshot;
pub use spacelet_error::{Error, Result, SnapshotProblem, StopReason};
pub use vm::{Attachments, Vm};
