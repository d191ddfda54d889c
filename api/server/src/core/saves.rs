//! The saved state of sandboxes and snapshots, and what it takes of the host's disk.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use spacelet_vmm::{Error, Home, Saved, Store};
use tokio::task::spawn_blocking;

use super::disk_ledger::DiskLedger;
use super::records::SaveStatus;
use crate::{Code, Result};

/// Appended to a sandbox's id, this names the disk that the guest left when it ended.
pub const FINAL_DISK_SUFFIX: &str = ".disk";

pub fn final_disk_name(id: &str) -> String {
    format!("{id}{FINAL_DISK_SUFFIX}")
}

/// The library's [`Store`], with each save counted in the disk ledger.
pub struct SaveStore {
    pub store: Store,
    ledger: Arc<DiskLedger>,
    data_folder: PathBuf,
    /// Holds the disks of running sandboxes.
    scratch_folder: PathBuf,
}

impl SaveStore {
    pub fn new(store: Store, data_folder: &Path, ledger: Arc<DiskLedger>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            store,
            ledger,
            data_folder: data_folder.into(),
            scratch_folder: Home::from_env()?.layer_folder(),
        }))
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        let saves = self.clone();
        Ok(spawn_blocking(move || work(&saves)).await?)
    }

    /// Reads which saves the sandbox `id` has, and counts them against its key. Blocks.
    pub fn read_status(&self, key_id: &str, id: &str) -> SaveStatus {
        let save = self.count(key_id, id);
        SaveStatus {
            has_save: save.is_some(),
            saved_at: save.flatten(),
            has_final_disk: self.count(key_id, &final_disk_name(id)).is_some(),
        }
    }

    /// Counts the save `name` against a key. Blocks.
    ///
    /// Returns `None` if there is no such save, and otherwise its time if that can be read.
    pub fn count(&self, key_id: &str, name: &str) -> Option<Option<Timestamp>> {
        match self.store.inspect(name) {
            Ok(Saved {
                changed_files,
                saved_at,
                ..
            }) => {
                self.ledger.set_save(key_id, name, changed_files);
                Some(saved_at.try_into().ok())
            }
            Err(Error::NotSaved { .. }) => None,
            Err(error) => {
                tracing::warn!(name, error = error.to_string(), "cannot read a save");
                Some(None)
            }
        }
    }

    /// Deletes the save `name`, if there is one.
    pub async fn remove(self: &Arc<Self>, key_id: &str, name: &str) -> Result<()> {
        let owned_name = name.to_owned();
        match self
            .blocking(move |saves| saves.store.remove(&owned_name))
            .await?
        {
            Ok(()) | Err(Error::NotSaved { .. }) => {
                self.ledger.set_save(key_id, name, BTreeMap::new())
            }
            Err(error) => return Err(Code::Internal.because(error)),
        }
        Ok(())
    }

    /// Tells the ledger how much of the disk is free. Blocks.
    ///
    /// `written_bytes` is what running sandboxes have written within their reservations.
    pub fn measure_free_space(&self, written_bytes: u64) {
        let device = |folder: &Path| folder.metadata().ok().map(|metadata| metadata.dev());
        let mut available = free_bytes(&self.scratch_folder).saturating_add(written_bytes);
        if device(&self.scratch_folder) != device(&self.data_folder) {
            available = available.min(free_bytes(&self.data_folder));
        }
        self.ledger.set_available(available);
    }
}

/// A folder that doesn't exist yet, or a file system that reports no size, sets no limit.
fn free_bytes(folder: &Path) -> u64 {
    const UNLIMITED: u64 = 1 << 60;
    match rustix::fs::statvfs(folder) {
        Ok(disk) if disk.f_blocks > 0 => disk.f_bavail.saturating_mul(disk.f_frsize),
        _ => UNLIMITED,
    }
}
