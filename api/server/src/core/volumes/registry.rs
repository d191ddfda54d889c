//! Creates, finds and removes volumes. Each is a record `ID.json`, with a folder `ID` beside it.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, mem};

use jiff::Timestamp;
use spacelet_store::{RecordStore, create_private_folder};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::usage::VolumeUsage;
use super::volume::{Volume, VolumeRecord};
use crate::confined::{ConfinedFolder, ConfinedPath};
use crate::core::claims::{Claim, ClaimCounter};
use crate::core::disk_ledger::DiskLedger;
use crate::core::keys::{Key, Keys};
use crate::sync::lock;
use crate::{Code, Problem, Result, secret};

const MAX_NAME_BYTES: usize = 128;
const MAX_THREADS_PER_KEY: usize = 64;
/// Ends the name of a volume's folder while that is being deleted.
const REMOVED_SUFFIX: &str = ".removed";
const UPLOADS_FOLDER: &str = "uploads";
const MIN_MEASURING_INTERVAL: Duration = Duration::from_secs(30);
/// Large volumes are measured less often, so that it takes about a twentieth of the time.
const MEASURING_PAUSE_FACTOR: u32 = 20;

pub struct Volumes {
    folder: PathBuf,
    records: RecordStore,
    ledger: Arc<DiskLedger>,
    index: Mutex<Index>,
    /// Held while a volume is added, and while one is taken away.
    change_lock: Mutex<()>,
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
        data_folder: &Path,
        keys: &Keys,
        ledger: Arc<DiskLedger>,
    ) -> Result<Arc<Self>> {
        let folder = data_folder.join("volumes");
        let volumes = Self {
            records: RecordStore::open(folder.clone())?,
            folder,
            ledger,
            index: Mutex::default(),
            change_lock: Mutex::default(),
        };
        let failed = |error| volumes.failure("open", error);
        _ = fs::remove_dir_all(volumes.uploads_folder());
        create_private_folder(&volumes.uploads_folder()).map_err(failed)?;
        for entry in fs::read_dir(&volumes.folder).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name();
            let name = name.to_string_lossy();
            if let Some(id) = name.strip_suffix(REMOVED_SUFFIX) {
                volumes.records.remove(id)?;
                lock(&volumes.index).leftovers.push(name.into());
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
        spawn_blocking(move || volumes.create_blocking(key, name)).await?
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
        let volumes = self.clone();
        let is_unused = |volume: &Volume| !volume.claims.is_claimed();
        spawn_blocking(move || volumes.remove_if(&volume, is_unused)).await?
    }

    /// Deletes all the volumes of a key that has been revoked, even those in use.
    pub(in crate::core) async fn remove_all(self: &Arc<Self>, key: Arc<Key>) -> Result<()> {
        let volumes = self.clone();
        let remove = move || {
            // A creation that began before the key was revoked may still be under way.
            drop(lock(&volumes.change_lock));
            let mut outcome = Ok(());
            for volume in volumes.list(&key) {
                outcome = outcome.and(volumes.remove_if(&volume, |_| true).map(drop));
            }
            outcome
        };
        spawn_blocking(remove).await?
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

    fn get(&self, id: &str) -> Option<Arc<Volume>> {
        lock(&self.index).by_id.get(id).cloned()
    }

    fn create_blocking(&self, key: Arc<Key>, name: String) -> Result<Arc<Volume>> {
        let _guard = lock(&self.change_lock);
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
        fs::create_dir(&folder).map_err(|error| self.failure("add to", error))?;
        self.records
            .put(&record.id, &record)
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
            key,
            record,
        });
        lock(&self.index).insert(&volume);
        volume
    }

    fn remove_if(&self, volume: &Arc<Volume>, condition: impl Fn(&Volume) -> bool) -> Result<bool> {
        let id = &volume.record.id;
        let removed_name = format!("{id}{REMOVED_SUFFIX}");
        {
            let _guard = lock(&self.change_lock);
            {
                // Claims are made under this lock, so none can follow the check.
                let mut index = lock(&self.index);
                if !condition(volume) {
                    return Ok(false);
                }
                index.remove(id)?;
            }
            match fs::rename(&volume.folder, self.folder.join(&removed_name)) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    lock(&self.index).insert(volume);
                    return Err(self.failure("remove from", error));
                }
                _ => volume.usage.mark_removed(),
            }
        }
        self.records.remove(id)?;
        tracing::info!(volume = id, "removed");
        self.delete_folder(&removed_name).map(|()| true)
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        let delete = || ConfinedFolder::open(&self.folder)?.remove(&ConfinedPath::new(name)?);
        // A write that was under way can make the first attempt fail.
        match delete().or_else(|_| delete()) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(self.failure("remove from", error))
            }
            _ => Ok(()),
        }
    }

    fn failure(&self, verb: &str, error: io::Error) -> Problem {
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
            owned.remove(&volume.record.name);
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
