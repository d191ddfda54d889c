//! The API keys. Only the hash of a key's secret is kept.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use super::lifecycle::LifecycleLog;
use super::profile::Profile;
use super::record_store::RecordStore;
use super::records::age_cursor;
use super::usage::{KeyUsage, UsageMeter, UsageRecord};
use crate::sync::lock;
use crate::{Code, Result, secret};

/// The id of the key that manages the others.
pub const FIRST_KEY_ID: &str = "first";
pub const KEYS_FOLDER: &str = "keys";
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
    /// The rate limiter's state: when the requests so far would be over at the allowed rate.
    rate_limit_clock: Mutex<Instant>,
    /// Held while the key or its stored usage changes.
    pub(super) change_lock: tokio::sync::Mutex<()>,
}

pub struct Keys {
    records: RecordStore,
    usage_records: RecordStore,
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
        data_folder: &Path,
        profiles: BTreeMap<String, Arc<Profile>>,
    ) -> Result<Arc<Self>> {
        let keys = Self {
            records: RecordStore::open(data_folder.join(KEYS_FOLDER))?,
            usage_records: RecordStore::open(data_folder.join("usage"))?,
            profiles,
            by_id: Mutex::default(),
            by_age: Mutex::default(),
            by_hash: Mutex::default(),
        };
        let usage = keys
            .usage_records
            .blocking
            .load::<UsageRecord>()?
            .into_iter();
        let usage: HashMap<_, _> = usage.map(|record| (record.key, record.usage)).collect();
        for record in keys.records.blocking.load::<KeyRecord>()? {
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
        self.records.put(key.id(), key.record()).await?;
        self.insert(key.clone());
        Ok((key, secret))
    }

    pub fn all(&self) -> Vec<Arc<Key>> {
        lock(&self.by_age).values().cloned().collect()
    }

    pub(super) async fn set_admin(&self, key: &Key, is_admin: bool) -> Result<()> {
        let record = KeyRecord {
            is_admin,
            ..key.record()
        };
        if record != key.record() {
            self.records.put(key.id(), record.clone()).await?;
            key.record.send_replace(record);
        }
        Ok(())
    }

    pub(super) async fn store_usage_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(USAGE_INTERVAL).await;
            for key in self.all() {
                // Revoking a key can take minutes, which must not hold up the others.
                if let Ok(_guard) = key.change_lock.try_lock() {
                    self.store_usage_of(&key).await;
                }
            }
        }
    }

    pub(crate) async fn store_usage(&self) {
        for key in self.all() {
            let _guard = key.change_lock.lock().await;
            self.store_usage_of(&key).await;
        }
    }

    /// Needs the key's `change_lock`. What can't be written stays in memory for the next call.
    async fn store_usage_of(&self, key: &Key) {
        // The key may have been purged since it was listed.
        let Some(usage) = key.usage.unstored().filter(|_| self.get(key.id()).is_ok()) else {
            return;
        };
        let record = UsageRecord {
            key: key.id().into(),
            usage,
        };
        match self.usage_records.put(key.id(), record).await {
            Ok(()) => key.usage.mark_stored(usage),
            Err(problem) => {
                tracing::warn!(
                    key = key.id(),
                    error = problem.detail,
                    "cannot store its usage"
                );
            }
        }
    }

    /// Leaves the key with no secret. This takes effect at once, even if it can't be stored.
    pub(super) async fn revoke(&self, key: &Key) -> Result<()> {
        let mut record = key.record();
        lock(&self.by_hash).remove(&std::mem::take(&mut record.sha256));
        record.revoked_at.get_or_insert_with(Timestamp::now);
        key.record.send_replace(record.clone());
        self.records.put(key.id(), record).await
    }

    /// Returns the new secret, which is not stored. A revoked key becomes valid again.
    pub(super) async fn replace_secret(&self, key: &Arc<Key>) -> Result<String> {
        let secret = new_secret()?;
        let record = KeyRecord {
            sha256: secret::hash(&secret),
            revoked_at: None,
            ..key.record()
        };
        self.records.put(key.id(), record.clone()).await?;
        let old = key.record.send_replace(record);
        lock(&self.by_hash).remove(&old.sha256);
        self.insert(key.clone());
        Ok(secret)
    }

    /// Deletes a key that has been revoked.
    pub(super) async fn delete(&self, key: &Key) -> Result<()> {
        self.usage_records.remove(key.id()).await?;
        self.records.remove(key.id()).await?;
        lock(&self.by_id).remove(key.id());
        lock(&self.by_age).remove(&key.cursor());
        Ok(())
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
            usage: UsageMeter::new(usage),
            events: LifecycleLog::new(MAX_EVENTS),
            rate_limit_clock: Mutex::new(Instant::now()),
            change_lock: Default::default(),
        }))
    }
}
