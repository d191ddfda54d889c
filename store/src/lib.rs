//! Whatever Spacelet keeps on disk: atomic writes, locks, versioned records and checksummed blobs.
//! It knows nothing of what the bytes mean. Every call blocks.
//!
//! | To keep | Use | As do |
//! |---|---|---|
//! | Large files under a name, replaced as one | [`BlobStore`] | Saved sandboxes, templates |
//! | A folder that is built once and never changed | [`StagedFolder`], [`checksum`] | Snapshots, the cache |
//! | A struct in binary | [`Envelope`] | Manifests, a machine's state |
//! | Structs in JSON, by id | `RecordStore` (feature `json`) | The server |
//! | Any other small file | [`write_atomically`] | |
//! | Other processes out | [`FileLock`] | The server's data folder, builds, pruning |
//!
//! # Saved sandboxes and templates
//!
//! The caller defines the manifest, and a [`Layout`] that tells the store which files are in use.
//! The store does all locking, linking, copying, syncing and cleaning up.
//!
//! ```
//! use std::io::Write;
//! use spacelet_store::{Blob, BlobInfo, BlobStore, Envelope, Layout, Sharing};
//!
//! const MANIFEST: Envelope = Envelope { file: "manifest", magic: *b"SPLTDEMO", version: 1 };
//! const SAVES: Layout = Layout {
//!     draft: "unfinished.part",
//!     is_ours: |file| file.ends_with(".part"),
//!     files_in_use: |manifest| {
//!         let blobs: Vec<BlobInfo> = MANIFEST.decode(manifest).ok()?;
//!         Some(blobs.into_iter().map(|blob| blob.name).collect())
//!     },
//!     sharing: Some(Sharing { folder: ".parts", is_borrowed: |file| file.starts_with("root-") }),
//! };
//!
//! # let folder = tempfile::tempdir()?;
//! let store = BlobStore::new(folder.path(), SAVES);
//! store.sweep_abandoned();
//!
//! // A file that is already on disk for good is a `Blob::durable`, and is linked, not copied.
//! let mut file = tempfile::tempfile()?;
//! file.write_all(b"memory")?;
//! let blob = Blob::temporary("memory-1.part".into(), file);
//! store.put("work", &MANIFEST.encode(&vec![blob.info()?])?, [&blob])?;
//! assert_eq!(store.names()?, ["work"]);
//!
//! let entry = store.read("work")?; // Nobody can change it until this is dropped.
//! let blobs: Vec<BlobInfo> = MANIFEST.decode(&entry.manifest()?)?;
//! let blob = entry.open(&blobs[0])?.expect("missing or damaged");
//! drop(entry);
//!
//! store.remove("work")?;
//! assert!(blob.is_intact()?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Templates differ in four ways. Their layout has `draft: "unfinished"` and `sharing: None`.
//! They are read with no lock, through [`BlobStore::open_unlocked`]. Their `identity` is
//! an [attachment](BlobStore::attach), which both of the layout's functions must name. And
//! pruning calls [`BlobStore::remove_leftovers`].
//!
//! # Snapshots and cache entries
//!
//! ```
//! use std::fs::{self, File};
//! use spacelet_store::{Envelope, StagedFolder, checksum, write_atomically};
//!
//! const SUMS: Envelope = Envelope { file: "checksums", magic: *b"SPLTDEMO", version: 1 };
//!
//! # let parent = tempfile::tempdir()?;
//! let target = parent.path().join("snapshot");
//! let staged = StagedFolder::beside(&target, ".snapshot-")?;
//! fs::write(staged.path().join("memory"), "bytes")?;
//! let sum = checksum::seal(&File::open(staged.path().join("memory"))?)?;
//! write_atomically(&staged.path().join(SUMS.file), &SUMS.encode(&sum)?)?;
//! staged.publish(&target)?;
//!
//! let sum = SUMS.decode(&fs::read(target.join(SUMS.file))?)?;
//! assert!(checksum::verify(&File::open(target.join("memory"))?, sum)?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # The server
//!
//! Async callers wrap these calls in `spawn_blocking`.
//!
//! ```
//! # #[cfg(feature = "json")] {
//! use std::io::ErrorKind;
//! use spacelet_store::{FileLock, LockMode, RecordStore};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Key { name: String }
//!
//! # let folder = tempfile::tempdir()?;
//! # let data = folder.path();
//! let _lock = FileLock::file(&data.join("lock"), LockMode::TryExclusive)?;
//! let second = FileLock::file(&data.join("lock"), LockMode::TryExclusive);
//! assert_eq!(second.unwrap_err().kind(), ErrorKind::WouldBlock);
//!
//! let keys = RecordStore::open(data.join("keys"))?;
//! keys.put("8c1d", Key { name: "builds".into() })?;
//! assert_eq!(keys.load::<Key>()?[0].name, "builds");
//! keys.remove("8c1d")?;
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod atomic;
mod blob;
mod blob_store;
pub mod checksum;
mod envelope;
mod free_space;
#[cfg(feature = "json")]
pub mod json;
mod layout;
mod lock;
#[cfg(feature = "json")]
mod record_store;
pub mod sparse;

pub use atomic::{StagedFolder, create_private_folder, sync_folder, write_atomically};
pub use blob::{Blob, BlobInfo};
pub use blob_store::{BlobStore, Entry, MANIFEST};
pub use envelope::{DecodeError, Envelope};
pub use free_space::check_free_space;
pub use layout::{Layout, Sharing};
pub use lock::{FileLock, LockMode};
#[cfg(feature = "json")]
pub use record_store::{RecordStore, RecordStoreError};
