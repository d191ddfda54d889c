//! The snapshots of all keys: saved copies of sandboxes, from which new sandboxes start.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use spacelet_cluster::FolderChanges;

use super::claims::Claim;
use super::cluster::Cluster;
use super::keys::Key;
use super::mounts::Mounts;
use super::record_store::{RecordStore, Stores};
use super::records::SnapshotRecord;
use super::saves::{SaveStore, save_folder, upload_save};
use crate::sync::{lock, run_detached};
use crate::{Code, Result};

pub const KIND: &str = "snapshots";

pub struct Snapshots {
    by_id: Mutex<BTreeMap<String, Arc<SnapshotRecord>>>,
    /// On the sources of each snapshot's mounts, by its id.
    claims: Mutex<BTreeMap<String, Vec<Claim>>>,
    records: RecordStore,
    saves: Arc<SaveStore>,
    cluster: Option<Arc<Cluster>>,
    /// In a cluster, when those that this machine has a copy of were last used, by id.
    copies: Mutex<HashMap<String, Instant>>,
}

impl Snapshots {
    pub(super) fn open(
        stores: &Stores,
        saves: Arc<SaveStore>,
        mounts: &Mounts,
    ) -> Result<Arc<Self>> {
        let records = stores.records(KIND)?;
        let mut by_id = BTreeMap::new();
        let mut claims = BTreeMap::new();
        for snapshot in records.load::<SnapshotRecord>()? {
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
            cluster: stores.cluster.clone(),
            copies: Mutex::default(),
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
            let _lock = snapshots.records.lock(&snapshot.key).await?;
            let folders = FolderChanges::removing([save_folder(&snapshot.id)]);
            snapshots.records.remove_with(&snapshot.id, folders).await?;
            snapshots.forget(&snapshot.id);
            snapshots.saves.remove(&snapshot.key, &snapshot.id).await
        })
        .await
    }

    /// Removes a snapshot whose [`add`](Self::add) has failed. If a cluster has stored it all the same,
    /// it comes back through the feed.
    pub(super) async fn discard(self: &Arc<Self>, snapshot: Arc<SnapshotRecord>) {
        if self.remove(snapshot.clone()).await.is_err() && self.cluster.is_some() {
            _ = self.saves.remove(&snapshot.key, &snapshot.id).await;
        }
    }

    /// In a cluster, downloads the snapshot unless this machine has it.
    pub(super) async fn fetch(&self, snapshot: &SnapshotRecord) -> Result<()> {
        self.mark_used(&snapshot.id);
        self.saves.fetch(&snapshot.key, &snapshot.id).await?;
        self.mark_used(&snapshot.id);
        Ok(())
    }

    /// The ids of the snapshots that this machine has a copy of.
    pub(super) fn copied_ids(&self) -> Vec<String> {
        lock(&self.copies).keys().cloned().collect()
    }

    /// Deletes this machine's copies that have not been used for `idle`.
    pub(super) async fn drop_unused_copies(&self, idle: Duration) -> Result<()> {
        let is_unused = |id: &str| {
            lock(&self.copies)
                .get(id)
                .is_some_and(|time| time.elapsed() > idle)
        };
        for id in self.copied_ids().into_iter().filter(|id| is_unused(id)) {
            let _guard = self.saves.downloads.lock(&id).await;
            if is_unused(&id) {
                lock(&self.copies).remove(&id);
                let snapshot = lock(&self.by_id).get(&id).cloned();
                let key_id = snapshot.as_ref().map_or("", |snapshot| &snapshot.key);
                self.saves.remove(key_id, &id).await?;
            }
        }
        Ok(())
    }

    /// Applies another server's change.
    pub(super) fn apply(&self, id: &str, snapshot: Option<SnapshotRecord>, mounts: &Mounts) {
        if let Some(snapshot) = snapshot {
            let claims = mounts.claim_recorded(&snapshot.key, &snapshot.mounts);
            lock(&self.claims).insert(id.into(), claims);
            lock(&self.by_id).insert(id.into(), snapshot.into());
        } else if let Some(old) = self.forget(id) {
            let saves = self.saves.clone();
            tokio::spawn(async move { saves.remove(&old.key, &old.id).await });
        }
    }

    fn forget(&self, id: &str) -> Option<Arc<SnapshotRecord>> {
        lock(&self.claims).remove(id);
        lock(&self.copies).remove(id);
        lock(&self.by_id).remove(id)
    }

    fn mark_used(&self, id: &str) {
        if self.cluster.is_some() {
            lock(&self.copies).insert(id.into(), Instant::now());
        }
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
        let mut folders = FolderChanges::default();
        if let Some(cluster) = &self.cluster {
            let upload = upload_save(&cluster.copier, &self.saves.store, key.id(), &snapshot.id);
            folders.written.push(upload.await?);
        }
        let cluster_lock = self.records.lock(key.id()).await?;
        lock(&self.claims).insert(snapshot.id.clone(), claims);
        lock(&self.by_id).insert(snapshot.id.clone(), snapshot.clone());
        let store = async {
            self.check_quota(key, 0)?;
            let record = SnapshotRecord::clone(snapshot);
            self.records
                .write(&snapshot.id, Some(record), folders)
                .await
        };
        store.await.inspect_err(|_| _ = self.forget(&snapshot.id))?;
        self.mark_used(&snapshot.id);
        let mut renamed = None;
        for old in self.list(key) {
            if old.name.is_some()
                && old.name == snapshot.name
                && old.created_at < snapshot.created_at
            {
                let unnamed = SnapshotRecord {
                    name: None,
                    ..SnapshotRecord::clone(&old)
                };
                renamed = Some(self.records.put(&old.id, unnamed.clone()).await?);
                if let Some(current) = lock(&self.by_id).get_mut(&old.id) {
                    *current = Arc::new(unnamed);
                }
            }
        }
        drop(cluster_lock);
        if let Some(written) = renamed {
            written.until_followed().await;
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
