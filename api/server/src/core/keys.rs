//! The API keys. Only the hash of a key's secret is kept.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use spacelet_cluster::RecordLock;
use tokio::sync::{Semaphore, watch};

use super::lifecycle::LifecycleLog;
use super::profile::Profile;
use super::record_store::{RecordStore, Stores};
use super::records::age_cursor;
use super::usage::{KeyUsage, UsageMeter};
use super::usage_store::UsageStore;
use crate::sync::lock;
use crate::{Code, Result, secret};

/// The id of the key that manages the others.
pub const FIRST_KEY_ID: &str = "first";
pub const KIND: &str = "keys";
const MAX_EVENTS: usize = 1000;
const USAGE_INTERVAL: Duration = Duration::from_secs(10);

/// Stored on disk as users' data: add only optional fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRecord {
    pub id: String,
    pub name: String,
    pub profile: String,
    /// The hash of the secret. Empty while the key is revoked.
    pub sha256: String,
    pub created_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_admin: bool,
}

/// An owner of sandboxes and snapshots. It stays the same when its secret is replaced or revoked.
pub struct Key {
    id: String,
    record: watch::Sender<KeyRecord>,
    pub profile: Arc<Profile>,
    pub usage: Arc<UsageMeter>,
    /// Of its own sandboxes.
    pub events: LifecycleLog,
    /// One permit for each further sandbox that the key may run.
    pub(super) running_quota: Arc<Semaphore>,
    /// How many VMs it had on the other servers of a cluster when they were last counted.
    pub(super) vms_elsewhere: AtomicU64,
    /// The rate limiter's state: when the requests so far would be over at the allowed rate.
    rate_limit_clock: Mutex<Instant>,
    /// Held while the key changes.
    pub(super) change_lock: tokio::sync::Mutex<()>,
}

pub struct Keys {
    records: RecordStore,
    pub(super) usage: UsageStore,
    /// In a cluster, the position after which this server has had every event.
    events_start: Option<AtomicU64>,
    profiles: BTreeMap<String, Arc<Profile>>,
    by_id: Mutex<HashMap<String, Arc<Key>>>,
    /// By [`age_cursor`].
    by_age: Mutex<BTreeMap<String, Arc<Key>>>,
    /// The keys that aren't revoked, by the hashes of their secrets.
    by_hash: Mutex<HashMap<String, Arc<Key>>>,
}

pub(super) fn new_secret() -> Result<String> {
    Ok(format!("spl_{}", secret::random::<24>()?))
}

impl KeyRecord {
    pub(super) fn new(id: String, name: String, profile: String, secret: &str) -> Self {
        Self {
            id,
            name,
            profile,
            sha256: secret::hash(secret),
            created_at: Timestamp::now(),
            revoked_at: None,
            is_admin: false,
        }
    }
}

impl Key {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn record(&self) -> KeyRecord {
        self.record.borrow().clone()
    }

    fn cursor(&self) -> String {
        age_cursor(self.record.borrow().created_at, &self.id)
    }

    pub fn is_first(&self) -> bool {
        self.id == FIRST_KEY_ID
    }

    /// `what` is "keys" or "templates".
    pub fn check_may_manage(&self, what: &str) -> Result<()> {
        if !self.is_first() {
            return Err(Code::Forbidden.because(format!("only the first key manages {what}")));
        }
        Ok(())
    }

    /// Whether it may see and stop every key's sandboxes.
    pub fn is_admin(&self) -> bool {
        self.is_first() || self.record.borrow().is_admin
    }

    pub fn check_admin(&self) -> Result<()> {
        if !self.is_admin() {
            return Err(Code::Forbidden.because("only the first key and admin keys may do this"));
        }
        Ok(())
    }

    pub fn is_revoked(&self) -> bool {
        self.record.borrow().revoked_at.is_some()
    }

    pub fn check_valid(&self) -> Result<()> {
        if self.is_revoked() {
            return Err(Code::Unauthorized.because("the key is revoked"));
        }
        Ok(())
    }

    pub(crate) fn secret_hash(&self) -> String {
        self.record.borrow().sha256.clone()
    }

    /// For a request that has waited since it read `hash`, and is about to start a VM or receive new tokens.
    pub(crate) fn check_secret_unchanged(&self, hash: &str) -> Result<()> {
        if self.record.borrow().sha256 != hash {
            return Err(Code::Unauthorized.because("the key was revoked or rotated meanwhile"));
        }
        Ok(())
    }

    pub async fn until_revoked(self: Arc<Self>) {
        _ = self
            .record
            .subscribe()
            .wait_for(|record| record.revoked_at.is_some())
            .await;
    }

    /// Ends when the key is revoked, rotated, or made or unmade an admin.
    pub fn until_changed(&self) -> impl Future<Output = ()> + use<> {
        let mut records = self.record.subscribe();
        async move { _ = records.changed().await }
    }

    /// Counts a request against the key's rate limit, which allows a burst of one second's worth.
    pub fn admit_request(&self) -> Result<()> {
        const BURST: Duration = Duration::from_secs(1);
        self.check_valid()?;
        let rate = self.profile.settings.requests_per_second;
        let now = Instant::now();
        let mut clock = lock(&self.rate_limit_clock);
        let advanced = now.max(*clock) + BURST / rate.get();
        if advanced > now + BURST {
            return Err(Code::Busy.because(format!("this key may make {rate} requests a second")));
        }
        *clock = advanced;
        Ok(())
    }
}

impl Keys {
    pub(super) fn open(
        stores: &Stores,
        profiles: BTreeMap<String, Arc<Profile>>,
    ) -> Result<Arc<Self>> {
        let keys = Self {
            records: stores.records(KIND)?,
            usage: UsageStore::open(stores)?,
            events_start: stores.cluster.as_ref().map(|_| AtomicU64::new(0)),
            profiles,
            by_id: Mutex::default(),
            by_age: Mutex::default(),
            by_hash: Mutex::default(),
        };
        let usage = keys.usage.load()?;
        for record in keys.records.load::<KeyRecord>()? {
            let totals = usage.get(&record.id).copied().unwrap_or_default();
            keys.insert(keys.key_from(record, totals)?);
        }
        Ok(Arc::new(keys))
    }

    /// Finds the key of a request, and counts the request against that key's rate limit.
    pub fn authenticate(&self, secret: &str) -> Result<Arc<Key>> {
        let key = self
            .find_by_secret(secret)
            .ok_or_else(|| Code::Unauthorized.because("the key is unknown or revoked"))?;
        key.admit_request().map(|()| key)
    }

    pub fn find_by_secret(&self, secret: &str) -> Option<Arc<Key>> {
        let find = |secret: &str| lock(&self.by_hash).get(&secret::hash(secret)).cloned();
        // Some of E2B's clients take only a key with their own prefix.
        find(secret).or_else(|| find(&format!("spl_{}", secret.strip_prefix("e2b_")?)))
    }

    pub fn get(&self, id: &str) -> Result<Arc<Key>> {
        let key = lock(&self.by_id).get(id).cloned();
        key.ok_or_else(|| Code::NotFound.because(format!("no key has the id {id:?}")))
    }

    /// Up to `count` keys with their cursors, oldest first, starting after the cursor `after`.
    pub fn list(&self, after: &str, count: usize) -> Vec<(String, Arc<Key>)> {
        lock(&self.by_age)
            .range::<str, _>((Excluded(after), Unbounded))
            .take(count)
            .map(|(cursor, key)| (cursor.clone(), key.clone()))
            .collect()
    }

    /// Returns the key and its secret, which is not stored.
    pub async fn add(
        &self,
        name: String,
        profile: String,
        is_admin: bool,
    ) -> Result<(Arc<Key>, String)> {
        let secret = new_secret()?;
        let record = KeyRecord {
            is_admin,
            ..KeyRecord::new(secret::random::<8>()?, name, profile, &secret)
        };
        let key = self.key_from(record, KeyUsage::default())?;
        let _lock = self.records.lock(key.id()).await?;
        self.records.put(key.id(), key.record()).await?;
        self.insert(key.clone());
        Ok((key, secret))
    }

    pub fn all(&self) -> Vec<Arc<Key>> {
        lock(&self.by_age).values().cloned().collect()
    }

    pub(super) async fn set_admin(&self, key: &Key, is_admin: bool) -> Result<()> {
        let lock = self.lock(key).await?;
        let record = KeyRecord {
            is_admin,
            ..key.record()
        };
        if record != key.record() {
            let written = self.records.put(key.id(), record.clone()).await?;
            key.record.send_replace(record);
            drop(lock);
            written.until_followed().await;
        }
        Ok(())
    }

    pub(super) async fn store_usage_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(USAGE_INTERVAL).await;
            self.store_usage().await;
        }
    }

    /// What can't be written stays in memory for the next call.
    pub(crate) async fn store_usage(&self) {
        let meters = || {
            self.all()
                .into_iter()
                .map(|key| (key.id.clone(), key.usage.clone()))
                .collect()
        };
        if let Err(problem) = self.usage.store(meters).await {
            tracing::warn!(error = problem.detail, "cannot store the keys' usage");
        }
    }

    /// Leaves the key with no secret. On a single server this takes effect even if it can't be stored.
    pub(super) async fn revoke(&self, key: &Key) -> Result<()> {
        let cluster_lock = self.lock(key).await?;
        let mut record = key.record();
        lock(&self.by_hash).remove(&std::mem::take(&mut record.sha256));
        record.revoked_at.get_or_insert_with(Timestamp::now);
        key.record.send_replace(record.clone());
        let written = self.records.put(key.id(), record).await?;
        drop(cluster_lock);
        written.until_followed().await;
        Ok(())
    }

    /// Returns the new secret, which is not stored. A revoked key becomes valid again.
    pub(super) async fn replace_secret(&self, key: &Arc<Key>) -> Result<String> {
        let secret = new_secret()?;
        let lock = self.lock(key).await?;
        let record = KeyRecord {
            sha256: secret::hash(&secret),
            revoked_at: None,
            ..key.record()
        };
        let written = self.records.put(key.id(), record.clone()).await?;
        self.replace_record(key, record);
        drop(lock);
        written.until_followed().await;
        Ok(secret)
    }

    /// Deletes a key that has been revoked.
    pub(super) async fn delete(&self, key: &Key) -> Result<()> {
        let _lock = self.lock(key).await?;
        let _guard = self.usage.remove(key.id()).await?;
        self.records.remove(key.id()).await?;
        self.forget(key);
        Ok(())
    }

    /// Applies another server's change.
    pub(super) fn apply(&self, id: &str, record: Option<KeyRecord>) -> Result<()> {
        match (self.get(id), record) {
            (Ok(key), Some(record)) => self.replace_record(&key, record),
            (Err(_), Some(record)) => self.insert(self.key_from(record, KeyUsage::default())?),
            (Ok(key), None) => {
                let revoked = KeyRecord {
                    sha256: String::new(),
                    revoked_at: Some(Timestamp::now()),
                    ..key.record()
                };
                self.replace_record(&key, revoked);
                self.forget(&key);
            }
            (Err(_), None) => {}
        }
        Ok(())
    }

    /// Says that this server may have missed a cluster's events up to `position`.
    pub(super) fn skip_events_to(&self, position: u64) {
        if let Some(start) = &self.events_start {
            start.store(position, SeqCst);
        }
        self.all()
            .iter()
            .for_each(|key| key.events.skip_to(position));
    }

    /// Fails if another server has purged the key.
    async fn lock(&self, key: &Key) -> Result<Option<RecordLock>> {
        let lock = self.records.lock(key.id()).await?;
        self.get(key.id()).map(|_| lock)
    }

    fn replace_record(&self, key: &Arc<Key>, record: KeyRecord) {
        if record != key.record() {
            lock(&self.by_age).remove(&key.cursor());
            let old = key.record.send_replace(record);
            self.insert(key.clone());
            if old.sha256 != key.secret_hash() {
                lock(&self.by_hash).remove(&old.sha256);
            }
        }
    }

    fn forget(&self, key: &Key) {
        lock(&self.by_id).remove(key.id());
        lock(&self.by_age).remove(&key.cursor());
    }

    fn insert(&self, key: Arc<Key>) {
        if !key.is_revoked() {
            lock(&self.by_hash).insert(key.secret_hash(), key.clone());
        }
        lock(&self.by_age).insert(key.cursor(), key.clone());
        lock(&self.by_id).insert(key.id.clone(), key);
    }

    fn key_from(&self, record: KeyRecord, usage: KeyUsage) -> Result<Arc<Key>> {
        let Some(profile) = self.profiles.get(&record.profile) else {
            return Err(Code::NotFound.because(format_args!(
                "the config has no profile {:?} for the key {:?}",
                record.profile, record.name
            )));
        };
        Ok(Arc::new(Key {
            id: record.id.clone(),
            record: watch::Sender::new(record),
            running_quota: Arc::new(Semaphore::new(profile.max_running() as usize)),
            profile: profile.clone(),
            vms_elsewhere: AtomicU64::new(0),
            usage: UsageMeter::new(usage),
            events: match &self.events_start {
                Some(start) => LifecycleLog::starting_at(MAX_EVENTS, start.load(SeqCst)),
                None => LifecycleLog::new(MAX_EVENTS),
            },
            rate_limit_clock: Mutex::new(Instant::now()),
            change_lock: Default::default(),
        }))
    }
}
