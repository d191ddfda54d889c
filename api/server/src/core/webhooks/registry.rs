//! Keeps the webhooks, and runs a task for each that sends its key's events in order.

use std::collections::BTreeMap;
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
use crate::core::keys::{Key, Keys};
use crate::core::record_store::RecordStore;
use crate::sync::{lock, run_detached};
use crate::{Code, Result, secret};

const FOLDER: &str = "webhooks";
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
    sender: Arc<Sender>,
    by_id: Mutex<BTreeMap<String, Registered>>,
}

struct Registered {
    webhook: Arc<Webhook>,
    /// Dropping it stops the deliveries.
    task: JoinSet<()>,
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
        data_folder: &Path,
        keys: &Keys,
        network: Option<Arc<dyn Network>>,
    ) -> Result<Arc<Self>> {
        let webhooks = Self {
            records: RecordStore::open(data_folder.join(FOLDER))?,
            sender: Arc::new(Sender::new(network)),
            by_id: Mutex::default(),
        };
        for record in webhooks.records.blocking.load::<WebhookRecord>()? {
            // A key that was revoked must not get its webhooks back by a rotation.
            match keys.get(&record.key).ok().filter(|key| !key.is_revoked()) {
                Some(key) => {
                    let target = Target::parse(&record.url)?;
                    // From just before its log, which gives a `missed` for the time that the server was away.
                    let position = key.events.end() - 1;
                    webhooks.start(key, record, target, position);
                }
                None => webhooks.records.blocking.remove(&record.id)?,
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
            key.check_valid()?;
            key.check_secret_unchanged(&secret_hash)?;
            if webhooks.list(&key).len() >= MAX_WEBHOOKS_PER_KEY {
                return Err(Code::Conflict
                    .because(format!("a key may have {MAX_WEBHOOKS_PER_KEY} webhooks")));
            }
            webhooks.records.put(&record.id, record.clone()).await?;
            Ok(webhooks.start(key.clone(), record, target, key.events.end()))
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

    /// The deliveries stop even if the record can't be deleted.
    pub async fn remove(&self, key: &Key, id: &str) -> Result<()> {
        if !self.list(key).iter().any(|webhook| webhook.record.id == id) {
            return Err(Code::NotFound.because(format!("the webhook {id:?} was not found")));
        }
        lock(&self.by_id).remove(id);
        self.records.remove(id).await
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
        let registered = std::mem::take(&mut *lock(&self.by_id));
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
        task.spawn(deliver(
            self.sender.clone(),
            webhook.clone(),
            key,
            target,
            position,
        ));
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
    let store = spacelet_store::RecordStore::open(data_folder.join(FOLDER))?;
    for record in store.load::<WebhookRecord>()? {
        if record.key == key_id {
            store.remove(&record.id)?;
        }
    }
    Ok(())
}

/// Sends each line after `position` until it is accepted. A target that falls too far behind gets `missed`.
async fn deliver(
    sender: Arc<Sender>,
    webhook: Arc<Webhook>,
    key: Arc<Key>,
    target: Target,
    position: u64,
) {
    let WebhookRecord { id, secret, .. } = &webhook.record;
    let policy = Arc::new(key.profile.ceiling.clone());
    let mut lines = pin!(key.events.follow(position));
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
            let error = sender.send(&target, policy.clone(), message).await.err();
            lock(&webhook.last_error).clone_from(&error);
            let Some(error) = error else { break };
            tracing::warn!(
                key = key.id(),
                webhook = id,
                error,
                "cannot deliver an event"
            );
            sleep(delay).await;
            delay = MAX_RETRY_DELAY.min(delay * 2);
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
