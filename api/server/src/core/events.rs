//! Takes each lifecycle event to the logs: at once, or through a cluster's database, which gives all
//! servers the same events at the same positions.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::cluster::Cluster;
use super::keys::{Key, Keys};
use super::lifecycle::{LifecycleEvent, LifecycleLog};
use super::record_store::{decode_body, encode_body};
use crate::Result;
use crate::sync::lock;

const MAX_EVENTS: usize = 10_000;

pub struct EventBus {
    /// Of every key's sandboxes.
    pub log: LifecycleLog,
    cluster: Option<Arc<Cluster>>,
    keys: Arc<Keys>,
    unsent: Mutex<VecDeque<String>>,
    pub(super) has_unsent: Notify,
    /// Keeps this server's events in order.
    send_lock: tokio::sync::Mutex<()>,
    receive_lock: tokio::sync::Mutex<()>,
}

impl EventBus {
    pub fn new(cluster: Option<Arc<Cluster>>, keys: Arc<Keys>) -> Self {
        Self {
            log: match cluster {
                Some(_) => LifecycleLog::starting_at(MAX_EVENTS, 0),
                None => LifecycleLog::new(MAX_EVENTS),
            },
            cluster,
            keys,
            unsent: Mutex::default(),
            has_unsent: Notify::new(),
            send_lock: Default::default(),
            receive_lock: Default::default(),
        }
    }

    pub(super) fn publish(&self, event: LifecycleEvent, key: &Key) {
        if self.cluster.is_none() {
            return self.log.add(event, &key.events);
        }
        let mut unsent = lock(&self.unsent);
        if unsent.len() < MAX_EVENTS {
            unsent.extend(encode_body(event));
        }
        self.has_unsent.notify_one();
    }

    /// Sends this server's events to the cluster, and then receives all that are new.
    pub async fn exchange(&self) -> Result<()> {
        self.send().await?;
        self.receive().await
    }

    async fn send(&self) -> Result<()> {
        let _guard = self.send_lock.lock().await;
        let bodies = Vec::from(lock(&self.unsent).clone());
        if let Some(cluster) = self.cluster.as_ref().filter(|_| !bodies.is_empty()) {
            cluster.database.add_events(&bodies).await?;
            lock(&self.unsent).drain(..bodies.len());
        }
        Ok(())
    }

    async fn receive(&self) -> Result<()> {
        let Some(cluster) = &self.cluster else {
            return Ok(());
        };
        let _guard = self.receive_lock.lock().await;
        let received = cluster.database.events_after(self.log.end()).await?;
        if received.trimmed > self.log.end() {
            self.log.skip_to(received.trimmed);
            self.keys.skip_events_to(received.trimmed);
        }
        let decode = |(position, body): (u64, String)| {
            Ok(Arc::new(LifecycleEvent {
                position,
                ..decode_body(&body)?
            }))
        };
        let events = received
            .bodies
            .into_iter()
            .map(decode)
            .collect::<Result<Vec<_>>>()?;
        if events
            .iter()
            .any(|event| self.keys.get(&event.key).is_err())
        {
            cluster.feed.catch_up().await?;
        }
        for event in events {
            if let Ok(key) = self.keys.get(&event.key) {
                key.events.append(event.clone());
            }
            self.log.append(event);
        }
        Ok(())
    }
}
