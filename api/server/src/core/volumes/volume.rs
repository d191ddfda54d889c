//! One volume.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;

use super::usage::{VolumeUsage, Writers};
use crate::core::claims::{Claim, ClaimCounter};
use crate::core::keys::Key;
use crate::{Result, secret};

/// Stored on disk as users' data: add only optional fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub id: String,
    /// The id of the key that owns the volume.
    pub key: String,
    /// Unique among that key's volumes.
    pub name: String,
    /// The secret from which the token is derived.
    pub salt: String,
    pub created_at: Timestamp,
}

pub struct Volume {
    pub record: VolumeRecord,
    pub(super) key: Arc<Key>,
    pub(in crate::core) folder: PathBuf,
    pub(super) usage: VolumeUsage,
    pub(super) claims: ClaimCounter,
    /// Shared by all the key's volumes, so that its calls can't take every thread of the server.
    pub(super) threads: Arc<Semaphore>,
    /// Whether this server has the files, and serves them.
    pub(super) is_here: watch::Sender<bool>,
    /// Only in a cluster. Locked during each download and upload.
    pub(super) copy: tokio::sync::Mutex<Option<HeldCopy>>,
    pub(super) last_used: Mutex<Instant>,
}

/// An inode, with what any write changes.
pub type FileVersion = (u64, u64, [i64; 4]);
/// The ids of the files that were uploaded last time, which need not be read again.
pub type KnownFiles = HashMap<FileVersion, String>;

/// What the server of a cluster that holds a volume knows of its last upload.
pub(super) struct HeldCopy {
    /// The id under which it has taken the volume.
    pub server: String,
    pub known: KnownFiles,
    /// Empty before the first.
    pub manifest: Vec<u8>,
    /// This and the time are from when that upload began.
    pub stored_writers: Writers,
    pub stored_at: Instant,
}

impl HeldCopy {
    pub fn may_be_outdated(&self, volume: &Volume) -> bool {
        self.stored_writers.is_any_open || self.stored_writers != volume.usage.writers()
    }
}

impl Volume {
    /// Keeps the volume from being removed.
    pub fn claim(&self) -> Claim {
        self.claims.claim()
    }

    pub fn is_here(&self) -> bool {
        *self.is_here.borrow()
    }

    /// Completes once this server no longer serves the volume.
    pub async fn until_gone(&self) {
        _ = self.is_here.subscribe().wait_for(|is_here| !is_here).await;
    }

    /// Gives access to the volume's files without a key. It changes with the key's secret.
    pub fn token(&self) -> String {
        secret::hash(&format!("{}:{}", self.record.salt, self.key.secret_hash()))
    }

    /// What counts against the key's quota. It may include files that were deleted lately.
    pub fn stored_bytes(&self) -> u64 {
        self.usage.bytes()
    }

    /// Brings [`stored_bytes`](Self::stored_bytes) up to date. Its writers wait meanwhile.
    pub async fn measure(self: Arc<Self>) -> Result<()> {
        let asked_at = Instant::now();
        self.run_blocking(move |volume| {
            let folder = &volume.folder;
            volume.usage.measure_with_writers_held(folder, asked_at);
        })
        .await
    }

    /// Runs `work` on a thread that may block, once the key has one to spare.
    pub(super) async fn run_blocking<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> T + Send + 'static,
    ) -> Result<T> {
        let permit = self.threads.clone().acquire_owned().await;
        let work = move || {
            let _permit = permit;
            work(self)
        };
        Ok(spawn_blocking(work).await?)
    }
}
