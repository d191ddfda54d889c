//! Writes sandboxes' records: to the data folder, or to the database together with their saves.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spacelet_cluster::{Error, FolderChanges, Quota, SandboxRow};

use super::entry::{SandboxEntry, moved};
use super::registry::Sandboxes;
use crate::core::cluster::Cluster;
use crate::core::record_store::{decode_body, encode_body};
use crate::core::records::{MountSource, SandboxRecord, SandboxState, SaveStatus, age_cursor};
use crate::core::saves::{final_disk_name, save_folder, upload_save};
use crate::sync::lock;
use crate::{Result, secret};

/// The label of a sandbox that is paused only because its server has stopped.
pub(super) const TO_RESUME: &str = "to resume";
pub(super) const DISPOSABLE: &str = "disposable";

/// Stored in the database as users' data: add only optional fields.
#[derive(Serialize, Deserialize)]
struct RowBody {
    record: SandboxRecord,
    saves: SaveStatus,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum WriteKind {
    Creation,
    Resume,
    Other,
}

/// A digest, since users' text may be long, or hold what PostgreSQL's can't.
pub(super) fn label(kind: &str, value: impl Serialize) -> String {
    secret::hash(&serde_json::json!([kind, value]).to_string())[..32].into()
}

pub(in crate::core) fn mount_label(source: &MountSource) -> String {
    label("mount", source)
}

pub(in crate::core) fn row_of(record: &SandboxRecord) -> Result<SandboxRow> {
    let mut labels = vec![label("template", &record.template)];
    labels.extend(record.metadata.iter().map(|pair| label("metadata", pair)));
    labels.extend(record.mounts.iter().map(|mount| mount_label(&mount.source)));
    labels.extend(record.resumes_at_start.then(|| TO_RESUME.into()));
    labels.extend(record.is_disposable().then(|| DISPOSABLE.into()));
    let due_at = match record.expires_at() {
        _ if record.resumes_at_start => Some(0),
        time => time.map(|time| time.as_microsecond()),
    };
    Ok(SandboxRow {
        id: record.id.clone(),
        key: record.key.clone(),
        cursor: age_cursor(record.created_at, &record.id),
        state: record.state.name(),
        labels,
        cpu: record.cpu.clone(),
        memory: record.size.memory,
        disk: record.size.disk,
        due_at,
        token: record.tokens.everything.clone(),
        body: encode_body(RowBody {
            record: record.clone(),
            saves: record.saves,
        })?,
    })
}

pub(super) fn record_of(body: &str) -> Result<SandboxRecord> {
    let RowBody { record, saves } = decode_body(body)?;
    Ok(SandboxRecord { saves, ..record })
}

/// The names of a sandbox's saves, each with whether it exists.
pub(in crate::core) fn save_names(record: &SandboxRecord) -> [(String, bool); 2] {
    [
        (record.id.clone(), record.saves.has_save),
        (final_disk_name(&record.id), record.saves.has_final_disk),
    ]
}

impl Sandboxes {
    /// Writes the record if it is dirty. Until that succeeds, a restarted server would take a
    /// paused sandbox for a lost one.
    pub(super) async fn flush_record_locked(&self, entry: &SandboxEntry) -> Result<()> {
        if entry.is_released() && entry.inner().is_dirty {
            return Err(moved(&entry.id));
        }
        if entry.is_dirty() {
            self.write_record_locked(entry, &entry.record(), WriteKind::Other)
                .await?;
            entry.inner().is_dirty = false;
        }
        Ok(())
    }

    /// Stores `record`, which need not be the entry's yet. In a cluster, its saves are stored too.
    pub(super) async fn write_record_locked(
        &self,
        entry: &SandboxEntry,
        record: &SandboxRecord,
        kind: WriteKind,
    ) -> Result<()> {
        let (Some(cluster), Some(fence)) = (&self.cluster, &entry.fence) else {
            return self.records.put(&entry.id, record.clone()).await.map(drop);
        };
        let mut folders = FolderChanges::default();
        let has_new_saves = entry.inner().has_new_saves;
        for (name, exists) in save_names(record) {
            if !exists {
                folders.removed.push(save_folder(&name));
            } else if has_new_saves && self.saves.is_local(&name) {
                let upload = upload_save(&cluster.copier, &self.saves.store, &record.key, &name);
                folders.written.push(upload.await?);
            }
        }
        let limits = &entry.key.profile.settings;
        let quota = Quota {
            sandboxes: (kind == WriteKind::Creation).then_some(limits.sandboxes as u64),
            running: limits
                .running
                .filter(|_| kind != WriteKind::Other)
                .map(|max| max.get().into()),
        };
        let row = row_of(record)?;
        let database = &cluster.database;
        let written = match kind {
            WriteKind::Creation => {
                let server = Some(fence.server.as_str());
                database.insert_sandbox(&row, server, &folders, quota).await
            }
            _ => database.update_sandbox(&row, fence, &folders, quota).await,
        };
        self.check_written(entry, written).await?;
        entry.inner().has_new_saves = false;
        Ok(())
    }

    pub(super) async fn delete_record_locked(&self, entry: &SandboxEntry) -> Result<()> {
        let (Some(cluster), Some(fence)) = (&self.cluster, &entry.fence) else {
            return self.records.remove(&entry.id).await.map(drop);
        };
        let names = entry.read(save_names).map(|(name, _)| save_folder(&name));
        let folders = FolderChanges::removing(names);
        let deleted = cluster.database.delete_sandbox(&entry.id, fence, &folders);
        self.check_written(entry, deleted.await).await
    }

    /// Forgets a sandbox that this server may no longer hold, and deletes its copies of the saves.
    pub(super) async fn let_go_locked(&self, entry: &SandboxEntry) -> Result<()> {
        entry.mark_released();
        entry.kill_vm().await?;
        entry.inner().claims.clear();
        let _guard = self.taking_locks.lock(&entry.id).await;
        let is_current = |current: &Arc<SandboxEntry>| std::ptr::eq(&**current, entry);
        if lock(&self.by_id).get(&entry.id).is_some_and(is_current) {
            lock(&self.by_id).remove(&entry.id);
            self.remove_copies(&entry.record()).await?;
        }
        Ok(())
    }

    pub(super) async fn remove_copies(&self, record: &SandboxRecord) -> Result<()> {
        for (name, _) in save_names(record) {
            self.saves.remove(&record.key, &name).await?;
        }
        Ok(())
    }

    /// Lets any server take a sandbox that has no VM.
    pub(super) async fn release_locked(
        &self,
        cluster: &Cluster,
        entry: &SandboxEntry,
    ) -> Result<()> {
        self.flush_record_locked(entry).await?;
        let is_held = !entry.inner().is_removed && entry.state() != SandboxState::Running;
        let Some(fence) = entry.fence.as_ref().filter(|_| is_held) else {
            return Ok(());
        };
        // The entry stays listed meanwhile, so that no request takes the sandbox again too early.
        let released = cluster.database.release_sandbox(&entry.id, fence).await;
        self.let_go_locked(entry).await?;
        Ok(released?)
    }

    async fn check_written(&self, entry: &SandboxEntry, written: Result<(), Error>) -> Result<()> {
        match written {
            Ok(()) => Ok(()),
            Err(Error::Fenced) => {
                self.let_go_locked(entry).await?;
                Err(moved(&entry.id))
            }
            Err(error) => {
                // The write may have happened all the same.
                entry.inner().is_dirty = true;
                Err(error.into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::record_store::tests::assert_round_trip;

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        assert_round_trip::<RowBody>(include_str!("../golden/sandbox-row-v1.json"));
        assert_eq!(
            label("template", "base"),
            secret::hash(r#"["template","base"]"#)[..32]
        );
    }
}
