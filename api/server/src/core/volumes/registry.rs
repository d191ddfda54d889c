//! Creates, finds and removes volumes. Each is a record `ID.json`, with a folder `ID` beside it.
//! In a cluster the record is in the database, and only the server that holds the volume has the folder.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, mem};

use jiff::Timestamp;
use spacelet_cluster::FolderChanges;
use spacelet_store::create_private_folder;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::archive::folder_name;
use super::usage::VolumeUsage;
use super::volume::{Volume, VolumeRecord};
use crate::confined::{ConfinedFolder, ConfinedPath};
use crate::core::claims::{Claim, ClaimCounter};
use crate::core::cluster::Cluster;
use crate::core::disk_ledger::DiskLedger;
use crate::core::keys::{Key, Keys};
use crate::core::record_store::{RecordStore, Stores};
use crate::sync::{lock, run_detached};
use crate::{Code, Problem, Result, secret};

pub const KIND: &str = "volumes";
const MAX_NAME_BYTES: usize = 128;
const MAX_THREADS_PER_KEY: usize = 64;
/// Ends the name of a volume's folder while that is being deleted.
const REMOVED_SUFFIX: &str = ".removed";
const UPLOADS_FOLDER: &str = "uploads";
const STREAM_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_MEASURING_INTERVAL: Duration = Duration::from_secs(30);
/// Large volumes are measured less often, so that it takes about a twentieth of the time.
const MEASURING_PAUSE_FACTOR: u32 = 20;

pub struct Volumes {
    folder: PathBuf,
    records: RecordStore,
    pub(in crate::core) cluster: Option<Arc<Cluster>>,
    ledger: Arc<DiskLedger>,
    index: Mutex<Index>,
    /// Held while a volume is added, and while one is taken away.
    change_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Index {
    /// By the key's id, and then by name.
    by_key: HashMap<String, BTreeMap<String, Arc<Volume>>>,
    by_id: HashMap<String, Arc<Volume>>,
    /// The folders of removals that the last server didn't finish.
    leftovers: Vec<String>,
}

impl Volumes {
    pub(in crate::core) fn open(
        stores: &Stores,
        keys: &Keys,
        ledger: Arc<DiskLedger>,
    ) -> Result<Arc<Self>> {
        let folder = stores.folder.join(KIND);
        let volumes = Self {
            records: stores.records(KIND)?,
            cluster: stores.cluster.clone(),
            folder,
            ledger,
            index: Mutex::default(),
            change_lock: Default::default(),
        };
        let failed = |error| volumes.failure("open", error);
        _ = fs::remove_dir_all(volumes.uploads_folder());
        create_private_folder(&volumes.uploads_folder()).map_err(failed)?;
        for entry in fs::read_dir(&volumes.folder).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name();
            let name = name.to_string_lossy();
            match (volumes.records.local(), name.strip_suffix(REMOVED_SUFFIX)) {
                (Some(records), Some(id)) => {
                    records.remove(id)?;
                    lock(&volumes.index).leftovers.push(name.into());
                }
                // A copy that an earlier server of a cluster has left.
                (None, _) if name != UPLOADS_FOLDER => volumes.delete_folder(&name)?,
                _ => {}
            }
        }
        for record in volumes.records.load::<VolumeRecord>()? {
            match keys.get(&record.key) {
                Ok(key) => _ = volumes.insert(key, record),
                Err(_) => tracing::warn!(
                    volume = record.id,
                    "its key is missing, so it is left on disk"
                ),
            }
        }
        Ok(Arc::new(volumes))
    }

    pub async fn create(self: &Arc<Self>, key: &Arc<Key>, name: String) -> Result<Arc<Volume>> {
        check_name(&name)?;
        let volumes = self.clone();
        let key = key.clone();
        run_detached(async move { volumes.add(key, name).await }).await
    }

    /// A key's volumes, by name.
    pub fn list(&self, key: &Key) -> Vec<Arc<Volume>> {
        let index = lock(&self.index);
        let owned = index.by_key.get(key.id()).into_iter();
        owned.flat_map(BTreeMap::values).cloned().collect()
    }

    pub fn find(&self, key: &Key, name: &str) -> Result<Arc<Volume>> {
        lock(&self.index).find(key.id(), name).cloned()
    }

    /// Another key's volume is `NotFound`, like a volume that never existed.
    pub fn find_by_id(&self, key: &Key, id: &str) -> Result<Arc<Volume>> {
        self.get(id)
            .filter(|volume| volume.record.key == key.id())
            .ok_or_else(|| not_found(id))
    }

    /// For a request that carries a volume's token in place of a key. The request counts against
    /// the rate limit of the volume's key.
    pub fn find_by_token(&self, id: &str, token: Option<&str>) -> Result<Arc<Volume>> {
        let volume = self.get(id).ok_or_else(|| not_found(id))?;
        if !token.is_some_and(|token| secret::equal(token, &volume.token())) {
            return Err(Code::Unauthorized.because("the volume's token is missing or wrong"));
        }
        volume.key.admit_request().map(|()| volume)
    }

    pub(in crate::core) fn claim(&self, key_id: &str, name: &str) -> Result<Claim> {
        Ok(lock(&self.index).find(key_id, name)?.claims.claim())
    }

    /// Deletes a volume with its files. Returns false, and changes nothing, if it is in use.
    pub(in crate::core) async fn remove_if_unused(
        self: &Arc<Self>,
        volume: Arc<Volume>,
    ) -> Result<bool> {
        if self.cluster.is_some() {
            // The stream of a guest that has just ended on another server takes a moment to close.
            _ = timeout(STREAM_CLOSE_TIMEOUT, volume.claims.until_unclaimed()).await;
        }
        let is_unused = |volume: &Volume| !volume.claims.is_claimed();
        run_detached(self.clone().remove_if(volume, is_unused)).await
    }

    /// Deletes all the volumes of a key that has been revoked, even those in use.
    pub(in crate::core) async fn remove_all(self: &Arc<Self>, key: Arc<Key>) -> Result<()> {
        // A creation that began before the key was revoked may still be under way.
        drop(self.change_lock.lock().await);
        let mut outcome = Ok(());
        for volume in self.list(&key) {
            let removed = run_detached(self.clone().remove_if(volume, |_| true));
            outcome = outcome.and(removed.await.map(drop));
        }
        outcome
    }

    /// Stops counting the files that were deleted from a key's volumes.
    pub(in crate::core) async fn measure(&self, key: &Key) -> Result<()> {
        for volume in self.list(key) {
            volume.measure().await?;
        }
        Ok(())
    }

    /// Finishes interrupted removals, and then keeps the volumes' sizes up to date.
    pub(in crate::core) async fn maintain(self: Arc<Self>) {
        let leftovers = mem::take(&mut lock(&self.index).leftovers);
        for name in leftovers {
            let volumes = self.clone();
            if let Ok(Err(problem)) = spawn_blocking(move || volumes.delete_folder(&name)).await {
                tracing::error!(error = problem.detail, "cannot delete a removed volume");
            }
        }
        loop {
            let started = Instant::now();
            let all = Vec::from_iter(lock(&self.index).by_id.values().cloned());
            for volume in all {
                _ = spawn_blocking(move || volume.usage.measure(&volume.folder)).await;
            }
            sleep(MIN_MEASURING_INTERVAL.max(started.elapsed() * MEASURING_PAUSE_FACTOR)).await;
        }
    }

    /// Holds files until they are complete, where no guest can see them.
    pub(super) fn uploads_folder(&self) -> PathBuf {
        self.folder.join(UPLOADS_FOLDER)
    }

    pub fn get(&self, id: &str) -> Option<Arc<Volume>> {
        lock(&self.index).by_id.get(id).cloned()
    }

    /// The volumes whose files this server has.
    pub(in crate::core) fn held(&self) -> Vec<Arc<Volume>> {
        let index = lock(&self.index);
        index
            .by_id
            .values()
            .filter(|volume| volume.is_here())
            .cloned()
            .collect()
    }

    /// Applies another server's change.
    pub(in crate::core) fn apply(
        self: &Arc<Self>,
        id: &str,
        record: Option<VolumeRecord>,
        keys: &Keys,
    ) -> Result<()> {
        match (self.get(id), record) {
            (None, Some(record)) => _ = self.insert(keys.get(&record.key)?, record),
            (Some(volume), None) => _ = tokio::spawn(self.clone().forget(volume)),
            _ => {}
        }
        Ok(())
    }

    /// For a volume of a cluster whose record is deleted. The future deletes this machine's copy.
    fn forget(self: Arc<Self>, volume: Arc<Volume>) -> impl Future<Output = ()> {
        _ = lock(&self.index).remove(&volume.record.id);
        volume.usage.mark_removed();
        async move {
            if let Some(cluster) = &self.cluster {
                self.let_go(cluster, &volume).await;
            }
        }
    }

    async fn add(&self, key: Arc<Key>, name: String) -> Result<Arc<Volume>> {
        let _guard = self.change_lock.lock().await;
        let _lock = self.records.lock(key.id()).await?;
        key.check_valid()?;
        if self.find(&key, &name).is_ok() {
            return Err(Code::Conflict.because(format!("the volume {name:?} exists already")));
        }
        let max = key.profile.settings.volumes;
        if self.list(&key).len() >= max {
            return Err(Code::Busy.because(format!("this key may have {max} volumes; remove one")));
        }
        let record = VolumeRecord {
            id: secret::random::<10>()?,
            key: key.id().into(),
            name,
            salt: secret::random::<24>()?,
            created_at: Timestamp::now(),
        };
        let folder = self.folder.join(&record.id);
        if self.cluster.is_none() {
            fs::create_dir(&folder).map_err(|error| self.failure("add to", error))?;
        }
        self.records
            .put(&record.id, record.clone())
            .await
            .inspect_err(|_| _ = fs::remove_dir(&folder))?;
        tracing::info!(volume = record.id, "created");
        Ok(self.insert(key, record))
    }

    fn insert(&self, key: Arc<Key>, record: VolumeRecord) -> Arc<Volume> {
        let threads = match self.list(&key).first() {
            Some(other) => other.threads.clone(),
            None => Arc::new(Semaphore::new(MAX_THREADS_PER_KEY)),
        };
        let volume = Arc::new(Volume {
            threads,
            folder: self.folder.join(&record.id),
            usage: VolumeUsage::new(key.clone(), self.ledger.clone(), &record.id),
            claims: ClaimCounter::default(),
            is_here: watch::Sender::new(self.cluster.is_none()),
            copy: Default::default(),
            last_used: Mutex::new(Instant::now()),
            key,
            record,
        });
        if !volume.is_here() {
            volume.usage.set_present(false);
        }
        lock(&self.index).insert(&volume);
        volume
    }

    async fn remove_if(
        self: Arc<Self>,
        volume: Arc<Volume>,
        condition: fn(&Volume) -> bool,
    ) -> Result<bool> {
        let id = &volume.record.id;
        let guard = self.change_lock.lock().await;
        let cluster_lock = self.records.lock(&volume.record.key).await?;
        {
            // Claims are made under this lock, so none can follow the check.
            let mut index = lock(&self.index);
            if !condition(&volume) {
                return Ok(false);
            }
            index.remove(id)?;
        }
        if self.cluster.is_some() {
            let folders = FolderChanges::removing([folder_name(id)]);
            let removed = self.records.remove_with(id, folders).await;
            removed.inspect_err(|_| lock(&self.index).insert(&volume))?;
            drop((guard, cluster_lock));
            tracing::info!(volume = id, "removed");
            self.clone().forget(volume.clone()).await;
            return Ok(true);
        }
        let removed_name = format!("{id}{REMOVED_SUFFIX}");
        match fs::rename(&volume.folder, self.folder.join(&removed_name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                lock(&self.index).insert(&volume);
                return Err(self.failure("remove from", error));
            }
            _ => volume.usage.mark_removed(),
        }
        drop(guard);
        self.records.remove(id).await?;
        tracing::info!(volume = id, "removed");
        let volumes = self.clone();
        spawn_blocking(move || volumes.delete_folder(&removed_name)).await??;
        Ok(true)
    }

    pub(super) fn delete_folder(&self, name: &str) -> Result<()> {
        let delete = || ConfinedFolder::open(&self.folder)?.remove(&ConfinedPath::new(name)?);
        // A write that was under way can make the first attempt fail.
        match delete().or_else(|_| delete()) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(self.failure("remove from", error))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn failure(&self, verb: &str, error: io::Error) -> Problem {
        Code::Internal.because(format!("cannot {verb} {:?}: {error}", self.folder))
    }
}

impl Index {
    fn find(&self, key_id: &str, name: &str) -> Result<&Arc<Volume>> {
        let owned = self.by_key.get(key_id);
        owned
            .and_then(|owned| owned.get(name))
            .ok_or_else(|| not_found(name))
    }

    fn insert(&mut self, volume: &Arc<Volume>) {
        let VolumeRecord { id, key, name, .. } = volume.record.clone();
        let owned = self.by_key.entry(key).or_default();
        owned.insert(name, volume.clone());
        self.by_id.insert(id, volume.clone());
    }

    fn remove(&mut self, id: &str) -> Result<()> {
        let volume = self.by_id.remove(id).ok_or_else(|| not_found(id))?;
        if let Some(owned) = self.by_key.get_mut(&volume.record.key) {
            // A cluster's feed may bring a new volume before the deletion of its namesake.
            if owned
                .get(&volume.record.name)
                .is_some_and(|named| named.record.id == id)
            {
                owned.remove(&volume.record.name);
            }
        }
        Ok(())
    }
}

fn not_found(name: &str) -> Problem {
    Code::NotFound.because(format!("the volume {name:?} was not found"))
}

fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || name.starts_with('.')
        || !name.bytes().all(is_allowed)
    {
        return Err(Code::Invalid.because(format_args!(
            "a volume's name is 1 to {MAX_NAME_BYTES} letters, digits, '-', '_' or '.', and doesn't start with '.'"
        )));
    }
    Ok(())
}
