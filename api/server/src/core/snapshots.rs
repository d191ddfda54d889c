//! The snapshots of all keys: saved copies of sandboxes, from which new sandboxes start.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::claims::Claim;
use super::keys::Key;
use super::mounts::Mounts;
use super::record_store::RecordStore;
use super::records::SnapshotRecord;
use super::saves::SaveStore;
use crate::sync::{lock, run_detached};
use crate::{Code, Result};

pub struct Snapshots {
    by_id: Mutex<BTreeMap<String, Arc<SnapshotRecord>>>,
    /// On the sources of each snapshot's mounts, by its id.
    claims: Mutex<BTreeMap<String, Vec<Claim>>>,
    records: RecordStore,
    saves: Arc<SaveStore>,
}

impl Snapshots {
    pub(super) fn open(
        data_folder: &Path,
        saves: Arc<SaveStore>,
        mounts: &Mounts,
    ) -> Result<Arc<Self>> {
        let records = RecordStore::open(data_folder.join("snapshots"))?;
        let mut by_id = BTreeMap::new();
        let mut claims = BTreeMap::new();
        for snapshot in records.blocking.load::<SnapshotRecord>()? {
            saves.count(&snapshot.key, &snapshot.id);
            claims.insert(
                snapshot.id.clone(),
                mounts.claim_recorded(&snapshot.key, &snapshot.mounts),
            );
            by_id.insert(snapshot.id.clone(), Arc::new(snapshot));
        }
        Ok(Arc::new(Self {
            by_id: Mutex::new(by_id),
            claims: Mutex::new(claims),
            records,
            saves,
        }))
    }

    /// A key's snapshots, oldest first.
    pub fn list(&self, key: &Key) -> Vec<Arc<SnapshotRecord>> {
        let mut owned: Vec<_> = lock(&self.by_id)
            .values()
            .filter(|snapshot| snapshot.key == key.id())
            .cloned()
            .collect();
        owned.sort_by_key(|snapshot| snapshot.created_at);
        owned
    }

    /// The snapshots of one sandbox, oldest first.
    pub fn taken_of(&self, key: &Key, sandbox_id: &str) -> Vec<Arc<SnapshotRecord>> {
        let mut snapshots = self.list(key);
        snapshots.retain(|snapshot| snapshot.sandbox == sandbox_id);
        snapshots
    }

    /// Those of them that are checkpoints.
    pub fn checkpoints_of(&self, key: &Key, sandbox_id: &str) -> Vec<Arc<SnapshotRecord>> {
        let mut snapshots = self.taken_of(key, sandbox_id);
        snapshots.retain(|snapshot| snapshot.is_checkpoint);
        snapshots
    }

    pub fn find(&self, key: &Key, id_or_name: &str) -> Result<Arc<SnapshotRecord>> {
        let owned = self.list(key);
        let has_name =
            |snapshot: &&Arc<SnapshotRecord>| snapshot.name.as_deref() == Some(id_or_name);
        owned
            .iter()
            .find(|snapshot| snapshot.id == id_or_name)
            .or_else(|| owned.iter().rfind(has_name))
            .cloned()
            .ok_or_else(|| {
                Code::NotFound.because(format!("the snapshot {id_or_name:?} was not found"))
            })
    }

    /// Sandboxes that started from the snapshot are not affected.
    pub async fn remove(self: &Arc<Self>, snapshot: Arc<SnapshotRecord>) -> Result<()> {
        let snapshots = self.clone();
        run_detached(async move {
            snapshots.records.remove(&snapshot.id).await?;
            lock(&snapshots.by_id).remove(&snapshot.id);
            lock(&snapshots.claims).remove(&snapshot.id);
            snapshots.saves.remove(&snapshot.key, &snapshot.id).await
        })
        .await
    }

    pub(super) fn contains(&self, id: &str) -> bool {
        lock(&self.by_id).contains_key(id)
    }

    /// Records a snapshot whose state has been saved. Older snapshots of the same name lose it.
    pub(super) async fn add(
        &self,
        key: &Key,
        snapshot: &Arc<SnapshotRecord>,
        claims: Vec<Claim>,
    ) -> Result<()> {
        lock(&self.claims).insert(snapshot.id.clone(), claims);
        lock(&self.by_id).insert(snapshot.id.clone(), snapshot.clone());
        self.check_quota(key, 0)?;
        self.records
            .put(&snapshot.id, SnapshotRecord::clone(snapshot))
            .await?;
        for old in self.list(key) {
            if old.name.is_some()
                && old.name == snapshot.name
                && old.created_at < snapshot.created_at
            {
                let unnamed = SnapshotRecord {
                    name: None,
                    ..SnapshotRecord::clone(&old)
                };
                self.records.put(&old.id, unnamed.clone()).await?;
                if let Some(current) = lock(&self.by_id).get_mut(&old.id) {
                    *current = Arc::new(unnamed);
                }
            }
        }
        Ok(())
    }

    /// Checks that the key may have `additional` more snapshots.
    pub(super) fn check_quota(&self, key: &Key, additional: usize) -> Result<()> {
        key.check_valid()?;
        let max = key.profile.settings.snapshots;
        if self.list(key).len() + additional > max {
            return Err(
                Code::Busy.because(format!("this key may have {max} snapshots; remove one"))
            );
        }
        Ok(())
    }
}
