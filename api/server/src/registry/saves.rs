//! Keeps the records and the disk ledger in step with the store and the host's disk.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use spacelet_vmm::{Error, Saved};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Entry;
use super::record::Saves;
use crate::{Code, Result, Server, lock};

/// After a sandbox's id, it names the disk that the guest left when it ended.
pub(super) const FINAL_DISK_SUFFIX: &str = ".disk";
const MEASURING_INTERVAL: Duration = Duration::from_secs(5);

pub(super) fn final_disk_name(id: &str) -> String {
    format!("{id}{FINAL_DISK_SUFFIX}")
}

impl Server {
    /// Reads what the store has of a sandbox, and counts it for `key`. It blocks.
    pub(super) fn read_saves(&self, key: &str, id: &str) -> Saves {
        let save = self.store.inspect(id);
        let saved_at = save
            .as_ref()
            .ok()
            .and_then(|saved| Timestamp::try_from(saved.saved_at).ok());
        let disk_name = final_disk_name(id);
        Saves {
            saved_at,
            has_save: self.count_save(key, id, save),
            has_final_disk: self.count_save(key, &disk_name, self.store.inspect(&disk_name)),
        }
    }

    /// Returns whether there is such a save.
    pub(super) fn count_save(&self, key: &str, name: &str, saved: Result<Saved, Error>) -> bool {
        match saved {
            Ok(saved) => self.admission.disk.set_save(key, name, saved.changed_files),
            Err(Error::NotSaved { .. }) => return false,
            Err(error) => tracing::warn!(name, error = error.to_string(), "cannot read a save"),
        }
        true
    }

    /// After a change of the store, by one who has the sandbox's turn.
    pub(super) async fn refresh_saves(self: &Arc<Self>, entry: &Entry) -> Result<()> {
        let server = self.clone();
        let key = entry.key.clone();
        let id = entry.id.clone();
        let saves = spawn_blocking(move || server.read_saves(key.id(), &id)).await?;
        lock(&entry.now).record.saves = saves;
        Ok(())
    }

    pub(super) async fn discard_saved(&self, key: &str, name: &str) -> Result<()> {
        let store = self.store.clone();
        let owned_name = name.to_owned();
        match spawn_blocking(move || store.remove(&owned_name)).await? {
            Ok(()) | Err(Error::NotSaved { .. }) => {}
            Err(error) => return Err(Code::Internal.because(error)),
        }
        self.admission.disk.set_save(key, name, BTreeMap::new());
        Ok(())
    }

    pub(super) async fn discard_final_disk(&self, entry: &Entry) -> Result<()> {
        if entry.read(|record| record.saves.has_final_disk) {
            self.discard_saved(entry.key.id(), &final_disk_name(&entry.id))
                .await?;
            lock(&entry.now).record.saves.has_final_disk = false;
        }
        Ok(())
    }

    /// Has the default disk limit follow the free space, which other programs change too.
    pub(super) async fn follow_free_space(self: Arc<Self>) {
        loop {
            sleep(MEASURING_INTERVAL).await;
            let mut written = 0;
            for machine in self.entries().iter().filter_map(|entry| entry.machine()) {
                written += machine.usage().await.map_or(0, |usage| usage.unshared_disk);
            }
            let server = self.clone();
            _ = spawn_blocking(move || server.measure_room(written)).await;
        }
    }

    /// `written` is what running sandboxes have written within their reservations. It blocks.
    pub(crate) fn measure_room(&self, written: u64) {
        let device = |folder: &Path| folder.metadata().ok().map(|metadata| metadata.dev());
        let scratch_room = free_bytes(&self.scratch_folder).saturating_add(written);
        let room = if device(&self.scratch_folder) == device(&self.data_folder) {
            scratch_room
        } else {
            scratch_room.min(free_bytes(&self.data_folder))
        };
        self.admission.disk.set_room(room);
    }
}

/// A folder that isn't made yet, or a file system that tells no size, sets no limit.
fn free_bytes(folder: &Path) -> u64 {
    const UNLIMITED: u64 = 1 << 60;
    match rustix::fs::statvfs(folder) {
        Ok(disk) if disk.f_blocks > 0 => disk.f_bavail.saturating_mul(disk.f_frsize),
        _ => UNLIMITED,
    }
}
