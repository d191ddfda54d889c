//! The sandboxes of all keys. A key finds only its own.
//!
//! Each change holds its sandbox's change lock, runs to its end even if the client disconnects, and
//! is on disk when it returns. A method whose name ends in `_locked` needs that lock to be held.
//!
//! Each file calls only those before it in this order: `audit`, `entry`, `registry`, `losses`,
//! `changes`, `resuming`, `rollback`, `eviction`, `creation`, `maintenance`.

mod audit;
mod changes;
mod creation;
mod entry;
mod entrypoint;
mod eviction;
mod losses;
mod maintenance;
mod registry;
mod resuming;
mod rollback;

pub use self::creation::{AdmittedVm, SandboxSpec, SnapshotSpec, VmClaims};
pub use self::entry::{Lease, SandboxEntry};
pub use self::registry::Sandboxes;
pub use self::resuming::ResumeOptions;
