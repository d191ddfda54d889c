//! Keeps the webhooks, and runs a task for each that sends its key's events in order.
//!
//! In a cluster, one server sends all of a key's events. It stores how far each webhook has got, so that
//! another server can go on from there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use spacelet_vmm::proxy::Network;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::delivery::{Message, SECRET_PREFIX, Sender, Target};
use crate::core::cluster::Cluster;
use crate::core::keys::{Key, Keys};
use crate::core::record_store::{RecordStore, Stores};
use crate::sync::{lock, run_detached};
use crate::{Code, Result, secret};

pub const KIND: &str = "webhooks";
const MAX_WEBHOOKS_PER_KEY: usize = 10;
const FINISH_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);

/// Stored on disk as users' data: add only optional fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct WebhookRecord {
    pub id: String,
    /// The id of the key that owns the webhook.
    pub key: String,
    pub url: String,
    pub secret: String,
    pub created_at: Timestamp,
}

pub struct Webhook {
    pub record: WebhookRecord,
    last_error: Mutex<Option<String>>,
}

pub struct Webhooks {
    records: RecordStore,
    cluster: Option<Arc<Cluster>>,
    sender: Arc<Sender>,
    by_id: Mutex<BTreeMap<String, Registered>>,
}

struct Registered {
    webhook: Arc<Webhook>,
    /// Dropping it stops the deliveries.
    task: JoinSet<()>,
}

/// The name that the server which sends a key's events holds in a cluster.
pub fn webhooks_lease(key_id: &str) -> String {
    format!("{KIND}/{key_id}")
}

impl Webhook {
    /// Why the latest attempt failed, if it did.
    pub fn last_error(&self) -> Option<String> {
        lock(&self.last_error).clone()
    }
}

impl Webhooks {
    /// Call it before the sandboxes are loaded, so that the webhooks hear of those that were lost.
    pub fn open(
        stores: &Stores,
        keys: &Keys,
        network: Option<Arc<dyn Network>>,
    ) -> Result<Arc<Self>> {
        let webhooks = Self {
            records: stores.records(KIND)?,
            cluster: stores.cluster.clone(),
            sender: Arc::new(Sender::new(network)),
            by_id: Mutex::default(),
        };
        for record in webhooks.records.load::<WebhookRecord>()? {
            // A key that was revoked must not get its webhooks back by a rotation.
            match keys.get(&record.key).ok().filter(|key| !key.is_revoked()) {
                Some(key) => {
                    let target = Target::parse(&record.url)?;
                    // From just before its log, which gives a `missed` for the time that the server was away.
                    let position = key.events.end() - 1;
                    webhooks.start(key, record, target, position);
                }
                None => {
                    if let Some(records) = webhooks.records.local() {
                        records.remove(&record.id)?;
                    }
                }
            }
        }
        Ok(Arc::new(webhooks))
    }

    pub async fn add(self: &Arc<Self>, key: Arc<Key>, url: String) -> Result<Arc<Webhook>> {
        let target = Target::parse(&url)?;
        let rule = format!("{}:{}", target.host, target.port);
        if !key.profile.ceiling.covers(&rule)? {
            return Err(Code::Forbidden.because(format!("{rule} is beyond this key's ceiling")));
        }
        let record = WebhookRecord {
            id: secret::random::<8>()?,
            key: key.id().into(),
            url,
            // Hexadecimal digits are valid base64 too.
            secret: format!("{SECRET_PREFIX}{}", secret::random::<24>()?),
            created_at: Timestamp::now(),
        };
        let secret_hash = key.secret_hash();
        let webhooks = self.clone();
        run_detached(async move {
            let _guard = key.change_lock.lock().await;
            let _lock = webhooks.records.lock(key.id()).await?;
            key.check_valid()?;
            key.check_secret_unchanged(&secret_hash)?;
            if webhooks.list(&key).len() >= MAX_WEBHOOKS_PER_KEY {
                return Err(Code::Conflict
                    .because(format!("a key may have {MAX_WEBHOOKS_PER_KEY} webhooks")));
            }
            let position = key.events.end();
            webhooks.records.put(&record.id, record.clone()).await?;
            if let Some(cluster) = &webhooks.cluster {
                _ = cluster
                    .database
                    .raise_progress(KIND, &record.id, position)
                    .await;
            }
            Ok(webhooks.start(key.clone(), record, target, position))
        })
        .await
    }

    pub fn list(&self, key: &Key) -> Vec<Arc<Webhook>> {
        lock(&self.by_id)
            .values()
            .map(|registered| registered.webhook.clone())
            .filter(|webhook| webhook.record.key == key.id())
            .collect()
    }

    /// On a single server, the deliveries stop even if the record can't be deleted.
    pub async fn remove(&self, key: &Key, id: &str) -> Result<()> {
        let _lock = self.records.lock(key.id()).await?;
        if !self.list(key).iter().any(|webhook| webhook.record.id == id) {
            return Err(Code::NotFound.because(format!("the webhook {id:?} was not found")));
        }
        let removed = self.records.remove(id).await;
        if removed.is_ok() || self.cluster.is_none() {
            lock(&self.by_id).remove(id);
        }
        removed.map(drop)
    }

    /// Applies another server's change.
    pub(in crate::core) fn apply(
        &self,
        id: &str,
        record: Option<WebhookRecord>,
        keys: &Keys,
    ) -> Result<()> {
        lock(&self.by_id).remove(id);
        if let Some(record) = record {
            let key = keys.get(&record.key)?;
            let target = Target::parse(&record.url)?;
            let position = record.created_at.as_microsecond().try_into().unwrap_or(0);
            self.start(key, record, target, position);
        }
        Ok(())
    }

    /// The [leases](webhooks_lease) of the keys that have webhooks.
    pub(in crate::core) fn leases(&self) -> Vec<String> {
        let by_id = lock(&self.by_id);
        let keys = by_id
            .values()
            .map(|registered| &registered.webhook.record.key);
        BTreeSet::from_iter(keys)
            .into_iter()
            .map(|key| webhooks_lease(key))
            .collect()
    }

    pub(in crate::core) async fn remove_all(&self, key: &Key) -> Result<()> {
        let mut outcome = Ok(());
        for webhook in self.list(key) {
            outcome = outcome.and(self.remove(key, &webhook.record.id).await);
        }
        outcome
    }

    /// Waits briefly for the deliveries to end, as they do once the keys' logs are closed.
    pub(in crate::core) async fn finish(&self) {
        let mut registered = std::mem::take(&mut *lock(&self.by_id));
        if let Some(cluster) = &self.cluster {
            let held = cluster.held_names();
            registered.retain(|_, one| held.contains(&webhooks_lease(&one.webhook.record.key)));
        }
        let tasks = registered
            .into_values()
            .map(|registered| registered.task.join_all());
        _ = timeout(FINISH_TIMEOUT, join_all(tasks)).await;
    }

    fn start(
        &self,
        key: Arc<Key>,
        record: WebhookRecord,
        target: Target,
        position: u64,
    ) -> Arc<Webhook> {
        let webhook = Arc::new(Webhook {
            record,
            last_error: Mutex::default(),
        });
        let mut task = JoinSet::new();
        let delivery = Delivery {
            sender: self.sender.clone(),
            cluster: self.cluster.clone(),
            webhook: webhook.clone(),
            key,
            target,
        };
        task.spawn(delivery.run(position));
        let registered = Registered {
            webhook: webhook.clone(),
            task,
        };
        lock(&self.by_id).insert(webhook.record.id.clone(), registered);
        webhook
    }
}

/// Deletes a key's webhooks while no server has them open.
pub(in crate::core) fn remove_stored(data_folder: &Path, key_id: &str) -> Result<()> {
    let store = spacelet_store::RecordStore::open(data_folder.join(KIND))?;
    for record in store.load::<WebhookRecord>()? {
        if record.key == key_id {
            store.remove(&record.id)?;
        }
    }
    Ok(())
}

struct Delivery {
    sender: Arc<Sender>,
    cluster: Option<Arc<Cluster>>,
    webhook: Arc<Webhook>,
    key: Arc<Key>,
    target: Target,
}

impl Delivery {
    /// In a cluster, `position` is for a webhook whose progress has never been stored.
    async fn run(self, position: u64) {
        let Some(cluster) = &self.cluster else {
            return self.send_all(position).await;
        };
        let lease = webhooks_lease(self.key.id());
        loop {
            cluster.until_held_is(&lease, true).await;
            let Ok(progress) = cluster
                .database
                .progress(KIND, &self.webhook.record.id)
                .await
            else {
                sleep(FIRST_RETRY_DELAY).await;
                continue;
            };
            tokio::select! {
                () = self.send_all(progress.unwrap_or(position)) => return,
                () = cluster.until_held_is(&lease, false) => {}
            }
        }
    }

    /// Sends each line after `position` until it is accepted. A target that falls too far behind gets `missed`.
    async fn send_all(&self, position: u64) {
        let WebhookRecord { id, secret, .. } = &self.webhook.record;
        let policy = Arc::new(self.key.profile.ceiling.clone());
        let mut lines = pin!(self.key.events.follow(position));
        while let Some(line) = lines.next().await {
            let body = &serde_json::to_string(&line).unwrap_or_default();
            let message_id = &format!("{id}-{}", line.position());
            let mut delay = FIRST_RETRY_DELAY;
            loop {
                let message = Message {
                    id: message_id,
                    body,
                    secret,
                };
                let error = self
                    .sender
                    .send(&self.target, policy.clone(), message)
                    .await
                    .err();
                lock(&self.webhook.last_error).clone_from(&error);
                let Some(error) = error else { break };
                tracing::warn!(
                    key = self.key.id(),
                    webhook = id,
                    error,
                    "cannot deliver an event"
                );
                sleep(delay).await;
                delay = MAX_RETRY_DELAY.min(delay * 2);
            }
            if let Some(cluster) = &self.cluster {
                // If this fails, another server may send the event again, under the same id.
                _ = cluster
                    .database
                    .raise_progress(KIND, id, line.position())
                    .await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::WebhookRecord;
    use crate::core::record_store::tests::assert_round_trip;

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        assert_round_trip::<WebhookRecord>(include_str!("../golden/webhook-v1.json"));
    }
}
