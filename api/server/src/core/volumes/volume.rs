//! One volume.

use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::usage::VolumeUsage;
use crate::core::claims::ClaimCounter;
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
}

impl Volume {
    /// Gives access to the volume's files without a key. It changes with the key's secret.
    pub fn token(&self) -> String {
        secret::hash(&format!("{}:{}", self.record.salt, self.key.secret_hash()))
    }

    /// What counts against the key's quota. It may include files that were deleted lately.
    pub fn stored_bytes(&self) -> u64 {
        self.usage.bytes()
    }

    /// Brings [`stored_bytes`](Self::stored_bytes) up to date.
    pub async fn measure(self: Arc<Self>) -> Result<()> {
        Ok(spawn_blocking(move || self.usage.measure(&self.folder)).await?)
    }
}
