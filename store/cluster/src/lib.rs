//! What a cluster keeps in PostgreSQL and in object storage. It knows nothing of what a record or a
//! file means, and it has no tasks of its own.
//!
//! [`Database`] has the servers' leases, the records, and the index of the bucket. [`Blobs`] moves
//! files to and from the bucket. A [`Folder`] names uploaded files, and is committed together with
//! the record that it belongs to. [`EntryCopier`] does that for the entries of a `BlobStore`.

mod blobs;
mod bucket;
mod cache;
mod chunk;
mod collection;
mod database;
mod entries;
mod error;
mod events;
mod folders;
mod idempotency;
mod leases;
mod named_locks;
mod records;
mod sandboxes;
mod servers;
mod usage;

pub use blobs::{Blobs, FindData};
pub use bucket::Bucket;
pub use database::{Database, DatabaseAddress};
pub use entries::EntryCopier;
pub use error::{Error, Result};
pub use events::Events;
pub use folders::{Folder, FolderChanges};
pub use idempotency::Attempt;
pub use named_locks::NamedLocks;
pub use records::{Record, RecordLock};
pub use sandboxes::{Fence, Quota, SandboxFilter, SandboxRow, StoredSandbox};
pub use servers::{Candidate, Counters, Peer, ServerStatus};
pub use usage::{Holdings, Usage};
