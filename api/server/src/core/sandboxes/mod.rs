//! The sandboxes of all keys. A key finds only its own.
//!
//! Each change holds its sandbox's change lock, runs to its end even if the client disconnects, and
//! is stored when it returns. A method whose name ends in `_locked` needs that lock to be held.
//!
//! Each file calls only those before it in this order: `audit`, `entry`, `registry`, `storage`,
//! `losses`, `listing`, `holding`, `changes`, `resuming`, `rollback`, `actions`, `quotas`, `creation`,
//! `maintenance`.

mod actions;
mod audit;
mod changes;
mod creation;
mod entry;
mod entrypoint;
mod holding;
mod listing;
mod losses;
mod maintenance;
mod quotas;
mod registry;
mod resuming;
mod rollback;
mod storage;

pub use self::actions::SandboxAction;
pub use self::creation::{AdmittedVm, SandboxSpec, SnapshotSpec, VmClaims};
pub use self::entry::{Lease, SandboxEntry};
pub use self::holding::Search;
pub use self::listing::SandboxQuery;
pub use self::registry::{KIND, Sandboxes};
pub use self::resuming::ResumeOptions;
pub(super) use self::storage::{row_of, save_names};
