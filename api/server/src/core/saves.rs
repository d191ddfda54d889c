//! The saved state of sandboxes and snapshots, and what it takes of the host's disk.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use spacelet_cluster::{EntryCopier, Folder, NamedLocks};
use spacelet_store::BlobInfo;
use spacelet_vmm::{Error, Home, Saved, Store};
use tokio::task::spawn_blocking;

use super::cluster::Cluster;
use super::disk_ledger::DiskLedger;
use super::record_store::Stores;
use super::records::SaveStatus;
use crate::{Code, Result};

/// The store's folder in the data folder.
pub const SAVES_FOLDER: &str = "saved";
/// Appended to a sandbox's id, this names the disk that the guest left when it ended.
pub const FINAL_DISK_SUFFIX: &str = ".disk";

pub fn final_disk_name(id: &str) -> String {
    format!("{id}{FINAL_DISK_SUFFIX}")
}

/// The name of a save in a cluster.
pub fn save_folder(name: &str) -> String {
    format!("saves/{name}")
}

/// Uploads what the bucket lacks of the save `name`. The proxy's private key never goes there.
pub async fn upload_save(
    copier: &EntryCopier,
    store: &Store,
    key_id: &str,
    name: &str,
) -> Result<Folder> {
    let inspected = (store.clone(), name.to_owned());
    let saved = spawn_blocking(move || inspected.0.inspect(&inspected.1)).await??;
    let charge = |file: &BlobInfo| {
        let bytes = saved.changed_files.get(&file.name).copied().unwrap_or(0);
        (!Store::is_secret_file(&file.name)).then_some(bytes)
    };
    let owner = (save_folder(name), key_id);
    Ok(copier.upload(store.files(), name, owner, charge).await?)
}

/// The library's [`Store`], with each save counted in the disk ledger.
pub struct SaveStore {
    pub store: Store,
    ledger: Arc<DiskLedger>,
    data_folder: PathBuf,
    cluster: Option<Arc<Cluster>>,
    /// By the save's name.
    pub downloads: NamedLocks,
    /// Holds the disks of running sandboxes.
    scratch_folder: PathBuf,
}

impl SaveStore {
    pub fn new(store: Store, stores: &Stores, ledger: Arc<DiskLedger>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            store,
            ledger,
            data_folder: stores.folder.clone(),
            cluster: stores.cluster.clone(),
            downloads: NamedLocks::default(),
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

    /// Whether this machine has the save `name`.
    pub fn is_local(&self, name: &str) -> bool {
        self.store.files().contains(name)
    }

    /// In a cluster, downloads the save `name` unless this machine has it.
    pub async fn fetch(self: &Arc<Self>, key_id: &str, name: &str) -> Result<()> {
        let Some(cluster) = &self.cluster else {
            return Ok(());
        };
        let _guard = self.downloads.lock(name).await;
        if !self.is_local(name) {
            cluster
                .copier
                .download(&save_folder(name), self.store.files(), name)
                .await?;
            let save = (key_id.to_owned(), name.to_owned());
            self.blocking(move |saves| saves.count(&save.0, &save.1))
                .await?;
        }
        Ok(())
    }

    /// Deletes this machine's save `name`, if there is one.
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
