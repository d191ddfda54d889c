//! Who may call the server. Only a key's hash is kept.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use super::config::DEFAULT_PROFILE;
use super::disk::Shelf;
use super::profile::Profile;
use super::v1::paging::by_age;
use super::{Code, Problem, Result, Server, lock, secret};

/// The id of the key that manages the others.
pub const FIRST: &str = "first";
const SHORTEST: usize = 16;
pub const FOLDER: &str = "keys";

/// As it is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRecord {
    pub id: String,
    pub name: String,
    pub profile: String,
    /// Empty while it is revoked.
    pub sha256: String,
    pub created_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_at: Option<Timestamp>,
}

/// An owner of sandboxes and snapshots. It stays the same when its secret is replaced or revoked.
pub struct Key {
    id: String,
    record: watch::Sender<KeyRecord>,
    pub profile: Arc<Profile>,
    /// A permit for each sandbox that it may still run.
    pub(super) running: Arc<Semaphore>,
    /// When the requests so far will have been paid for.
    paid_at: Mutex<Instant>,
    /// Held while it is revoked, rotated or purged.
    pub(super) changing: tokio::sync::Mutex<()>,
}

pub struct Keys {
    shelf: Shelf,
    profiles: BTreeMap<String, Arc<Profile>>,
    by_id: Mutex<HashMap<String, Arc<Key>>>,
    /// By their places in a list.
    by_age: Mutex<BTreeMap<String, Arc<Key>>>,
    /// Those that aren't revoked.
    by_hash: Mutex<HashMap<String, Arc<Key>>>,
}

/// The key of a request, from `Authorization: Bearer` or `X-API-Key`.
pub struct Caller(pub Arc<Key>);

/// Makes `given` the first key. With none given and none stored, it returns a new one.
pub fn settle_first(data: &Path, given: Option<String>) -> Result<Option<String>> {
    let shelf = Shelf::open(data.join(FOLDER))?;
    let (first, others): (Vec<KeyRecord>, _) =
        (shelf.load()?.into_iter()).partition(|it: &KeyRecord| it.id == FIRST);
    let (secret, is_new) = match given {
        Some(secret) => (secret, false),
        None if first.is_empty() => (new_secret()?, true),
        None => return Ok(None),
    };
    if secret.len() < SHORTEST || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Code::Invalid.because(format_args!(
            "SPACELET_API_KEY must be {SHORTEST} or more ASCII characters, with no spaces"
        )));
    }
    let record = KeyRecord::new(FIRST.into(), FIRST.into(), DEFAULT_PROFILE.into(), &secret);
    if others.iter().any(|it| it.sha256 == record.sha256) {
        return Err(Code::Invalid.because("SPACELET_API_KEY holds a key other than the first"));
    }
    if first.iter().all(|it| it.sha256 != record.sha256) {
        shelf.put_now(FIRST, record)?;
    }
    Ok(is_new.then_some(secret))
}

fn new_secret() -> Result<String> {
    Ok(format!("spl_{}", secret::random::<24>()?))
}

impl KeyRecord {
    fn new(id: String, name: String, profile: String, secret: &str) -> Self {
        Self {
            id,
            name,
            profile,
            sha256: secret::hash(secret),
            created_at: Timestamp::now(),
            revoked_at: None,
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

    fn place(&self) -> String {
        by_age(self.record.borrow().created_at, &self.id)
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

    pub fn secret_hash(&self) -> String {
        self.record.borrow().sha256.clone()
    }

    /// For a request that has waited since it read `hash`, and would now be given new tokens.
    pub fn check_secret(&self, hash: &str) -> Result<()> {
        if self.record.borrow().sha256 != hash {
            return Err(Code::Unauthorized.because("the key was revoked or rotated meanwhile"));
        }
        Ok(())
    }

    pub async fn until_revoked(self: Arc<Self>) {
        let mut records = self.record.subscribe();
        _ = records.wait_for(|record| record.revoked_at.is_some()).await;
    }

    /// Lets a request in, and counts it against the key's rate, which allows a burst of one
    /// second's worth.
    pub fn charge(&self) -> Result<()> {
        const BURST: Duration = Duration::from_secs(1);
        self.check_valid()?;
        let rate = self.profile.settings.requests_per_second;
        let (now, mut paid_at) = (Instant::now(), lock(&self.paid_at));
        let later = now.max(*paid_at) + BURST / rate.get();
        if later > now + BURST {
            return Err(Code::Busy.because(format!("this key may make {rate} requests a second")));
        }
        *paid_at = later;
        Ok(())
    }
}

impl Keys {
    pub fn open(data: &Path, profiles: BTreeMap<String, Arc<Profile>>) -> Result<Self> {
        let keys = Self {
            shelf: Shelf::open(data.join(FOLDER))?,
            profiles,
            by_id: Mutex::default(),
            by_age: Mutex::default(),
            by_hash: Mutex::default(),
        };
        for record in keys.shelf.load()? {
            keys.insert(keys.key(record)?);
        }
        Ok(keys)
    }

    /// The key that the headers hold. It counts the request against that key's rate.
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<Arc<Key>> {
        let text = |name| headers.get(name)?.to_str().ok();
        let bearer = text(header::AUTHORIZATION.as_str()).and_then(|value| {
            let (scheme, secret) = value.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then_some(secret)
        });
        let secret = text("x-api-key").or(bearer).ok_or_else(|| {
            Code::Unauthorized.because("the request has no key; send `Authorization: Bearer KEY`")
        })?;
        let key = self.by_secret(secret.trim());
        let key = key.ok_or_else(|| Code::Unauthorized.because("the key is unknown or revoked"))?;
        key.charge().map(|()| key)
    }

    pub fn by_secret(&self, secret: &str) -> Option<Arc<Key>> {
        lock(&self.by_hash).get(&secret::hash(secret)).cloned()
    }

    pub fn find(&self, id: &str) -> Option<Arc<Key>> {
        lock(&self.by_id).get(id).cloned()
    }

    pub fn get(&self, id: &str) -> Result<Arc<Key>> {
        let unknown = || Code::NotFound.because(format!("no key has the id {id:?}"));
        self.find(id).ok_or_else(unknown)
    }

    /// Up to `count` keys with their places, the oldest first, from after the place `after`.
    pub fn list(&self, after: &str, count: usize) -> Vec<(String, Arc<Key>)> {
        let keys = lock(&self.by_age);
        let later = keys.range::<str, _>((Excluded(after), Unbounded));
        (later.take(count))
            .map(|(place, key)| (place.clone(), key.clone()))
            .collect()
    }

    /// Returns the key and its secret, which is not kept.
    pub async fn add(&self, name: String, profile: String) -> Result<(Arc<Key>, String)> {
        let secret = new_secret()?;
        let key = self.key(KeyRecord::new(
            secret::random::<8>()?,
            name,
            profile,
            &secret,
        ))?;
        self.shelf.put(key.id(), key.record()).await?;
        self.insert(key.clone());
        Ok((key, secret))
    }

    /// Leaves it with no secret. That holds at once, even if it can't be stored.
    pub(super) async fn revoke(&self, key: &Key) -> Result<()> {
        let mut record = key.record();
        lock(&self.by_hash).remove(&std::mem::take(&mut record.sha256));
        record.revoked_at.get_or_insert_with(Timestamp::now);
        key.record.send_replace(record.clone());
        self.shelf.put(key.id(), record).await
    }

    /// Returns its new secret, which is not kept. A revoked key is valid again.
    pub(super) async fn replace_secret(&self, key: &Arc<Key>) -> Result<String> {
        let secret = new_secret()?;
        let record = KeyRecord {
            sha256: secret::hash(&secret),
            revoked_at: None,
            ..key.record()
        };
        self.shelf.put(key.id(), record.clone()).await?;
        let old = key.record.send_replace(record);
        lock(&self.by_hash).remove(&old.sha256);
        self.insert(key.clone());
        Ok(secret)
    }

    /// Forgets a revoked key.
    pub(super) async fn delete(&self, key: &Key) -> Result<()> {
        self.shelf.remove(key.id()).await?;
        lock(&self.by_id).remove(key.id());
        lock(&self.by_age).remove(&key.place());
        Ok(())
    }

    fn insert(&self, key: Arc<Key>) {
        if !key.is_revoked() {
            lock(&self.by_hash).insert(key.record().sha256, key.clone());
        }
        lock(&self.by_age).insert(key.place(), key.clone());
        lock(&self.by_id).insert(key.id.clone(), key);
    }

    fn key(&self, record: KeyRecord) -> Result<Arc<Key>> {
        let profile = self.profiles.get(&record.profile).cloned().ok_or_else(|| {
            let KeyRecord { name, profile, .. } = &record;
            Code::NotFound.because(format_args!(
                "the config has no profile {profile:?} for the key {name:?}"
            ))
        })?;
        let running = (profile.settings.running).map_or(u32::MAX, |count| count.get());
        Ok(Arc::new(Key {
            id: record.id.clone(),
            record: watch::Sender::new(record),
            running: Arc::new(Semaphore::new(running as usize)),
            profile,
            paid_at: Mutex::new(Instant::now()),
            changing: Default::default(),
        }))
    }
}

impl FromRequestParts<Arc<Server>> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        // So that a request is charged once.
        if let Some(key) = parts.extensions.get::<Arc<Key>>() {
            return Ok(Self(key.clone()));
        }
        let key = server.keys.authenticate(&parts.headers)?;
        parts.extensions.insert(key.clone());
        tracing::Span::current().record("key", key.id());
        Ok(Self(key))
    }
}
