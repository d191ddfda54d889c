//! Stores the keys' usage: as a record for each key, or added to a cluster's totals.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard};

use super::cluster::Cluster;
use super::record_store::{RecordStore, Stores};
use super::usage::{KeyUsage, UsageMeter, UsageRecord};
use crate::Result;

pub const KIND: &str = "usage";

/// Each with its key's id.
type Meters = Vec<(String, Arc<UsageMeter>)>;

pub struct UsageStore {
    records: RecordStore,
    cluster: Option<Arc<Cluster>>,
    /// Locked during each call.
    batch: Mutex<Batch>,
}

/// What is being added to a cluster's totals. It is sent again until that is known to have worked.
#[derive(Default)]
pub struct Batch {
    number: u64,
    amounts: Vec<(String, spacelet_cluster::Usage)>,
    /// What those bring each meter's stored totals to.
    totals: Vec<(Arc<UsageMeter>, KeyUsage)>,
}

impl UsageStore {
    pub fn open(stores: &Stores) -> Result<Self> {
        Ok(Self {
            records: stores.records(KIND)?,
            cluster: stores.cluster.clone(),
            batch: Mutex::default(),
        })
    }

    /// A single server's totals, by the key's id.
    pub fn load(&self) -> Result<HashMap<String, KeyUsage>> {
        let records = self.records.load::<UsageRecord>()?.into_iter();
        Ok(records.map(|record| (record.key, record.usage)).collect())
    }

    /// `meters` is called under the lock, so that it has none of a key that was deleted meanwhile.
    pub async fn store(&self, meters: impl FnOnce() -> Meters) -> Result<()> {
        let mut batch = self.batch.lock().await;
        if let Some(cluster) = &self.cluster {
            return batch.add_all(cluster, &meters()).await;
        }
        let mut outcome = Ok(());
        for (key, meter) in meters() {
            if let Some((usage, _)) = meter.unstored() {
                let stored = self
                    .records
                    .put(&key.clone(), UsageRecord { key, usage })
                    .await;
                outcome = outcome.and(stored.map(|_| meter.mark_stored(usage)));
            }
        }
        outcome
    }

    /// Tells `meters` what the rest of a cluster has stored.
    pub async fn refresh(&self, cluster: &Cluster, meters: Meters) -> Result<()> {
        let mut batch = self.batch.lock().await;
        batch.send(cluster).await?;
        let keys = Vec::from_iter(meters.iter().map(|(key, _)| key.clone()));
        let totals = cluster.database.usage(&keys).await?;
        for (key, meter) in meters {
            meter.set_cluster_totals(totals.get(&key).copied().unwrap_or_default().into());
        }
        Ok(())
    }

    /// Nothing is stored until the result is dropped. A cluster collects the totals of deleted keys.
    pub async fn remove(&self, key_id: &str) -> Result<MutexGuard<'_, Batch>> {
        let guard = self.batch.lock().await;
        if self.cluster.is_none() {
            self.records.remove(key_id).await?;
        }
        Ok(guard)
    }
}

impl Batch {
    async fn add_all(&mut self, cluster: &Cluster, meters: &Meters) -> Result<()> {
        self.send(cluster).await?;
        self.number += 1;
        for (key, meter) in meters {
            if let Some((totals, added)) = meter.unstored() {
                self.amounts.push((key.clone(), added.into()));
                self.totals.push((meter.clone(), totals));
            }
        }
        self.send(cluster).await
    }

    async fn send(&mut self, cluster: &Cluster) -> Result<()> {
        if !self.amounts.is_empty() {
            let server = cluster.check_lease()?;
            let batch = Some((server.as_str(), self.number));
            cluster.database.add_usage(batch, &self.amounts).await?;
            self.amounts.clear();
            for (meter, totals) in self.totals.drain(..) {
                meter.mark_stored(totals);
            }
        }
        Ok(())
    }
}
