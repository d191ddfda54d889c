//! The stored lists of the keys with which each template is shared.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::core::keys::FIRST_KEY_ID;
use crate::core::record_store::{RecordStore, Stores};
use crate::sync::lock;

pub const KIND: &str = "shares";

/// Stored on disk as users' data: add only optional fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShareRecord {
    pub template: String,
    /// Keeps a later template of the same name from inheriting the share.
    pub identity: String,
    pub keys: BTreeSet<String>,
}

pub struct Shares {
    records: RecordStore,
    by_template: Mutex<BTreeMap<String, Arc<ShareRecord>>>,
    /// Makes the disk and the map see changes in the same order.
    change_lock: tokio::sync::Mutex<()>,
}

impl Shares {
    pub fn open(stores: &Stores) -> Result<Self> {
        let records = stores.records(KIND)?;
        let by_template = records
            .load::<ShareRecord>()?
            .into_iter()
            .map(|share| (share.template.clone(), Arc::new(share)));
        Ok(Self {
            records,
            by_template: Mutex::new(by_template.collect()),
            change_lock: Default::default(),
        })
    }

    pub fn get(&self, template: &str) -> Option<Arc<ShareRecord>> {
        lock(&self.by_template).get(template).cloned()
    }

    pub async fn set(&self, share: ShareRecord) -> Result<()> {
        let _guard = self.change_lock.lock().await;
        let cluster_lock = self.records.lock(FIRST_KEY_ID).await?;
        let written = self.records.put(&share.template, share.clone()).await?;
        self.apply(share);
        drop(cluster_lock);
        written.until_followed().await;
        Ok(())
    }

    /// A share is replaced, but never deleted.
    pub fn apply(&self, share: ShareRecord) {
        lock(&self.by_template).insert(share.template.clone(), Arc::new(share));
    }

    pub fn names(&self) -> Vec<String> {
        lock(&self.by_template).keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::record_store::tests::assert_round_trip;

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        assert_round_trip::<ShareRecord>(include_str!("../golden/share-v1.json"));
    }
}
