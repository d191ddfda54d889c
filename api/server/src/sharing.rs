//! Which keys may use a template.
//!
//! Those that the config lists are for all. Any other belongs to the first key, which stands for
//! whoever builds on this machine, until that key shares it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use spacelet_vmm::internal;
use tokio::task::spawn_blocking;

use super::disk::Shelf;
use super::keys::FIRST;
use super::templates::Offer;
use super::{Code, Key, Result, Server, detached, lock};

/// In place of a key's id.
const EVERY_KEY: &str = "*";

/// As it is stored. It is users' data: add only optional fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShareRecord {
    template: String,
    /// So that a later template of the same name is not shared unasked.
    identity: String,
    keys: BTreeSet<String>,
}

pub struct Shares {
    shelf: Shelf,
    by_template: Mutex<BTreeMap<String, ShareRecord>>,
    /// Held through a change, so that the disk and the map see changes in the same order.
    changing: tokio::sync::Mutex<()>,
}

impl Shares {
    pub fn open(data: &Path) -> Result<Self> {
        let shelf = Shelf::open(data.join("shares"))?;
        let records = shelf.load::<ShareRecord>()?.into_iter();
        Ok(Self {
            shelf,
            by_template: Mutex::new(
                records
                    .map(|record| (record.template.clone(), record))
                    .collect(),
            ),
            changing: Default::default(),
        })
    }

    async fn set(&self, record: ShareRecord) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.shelf.put(&record.template, record.clone()).await?;
        lock(&self.by_template).insert(record.template.clone(), record);
        Ok(())
    }
}

impl Server {
    /// The template of this name, if `key` may use it.
    pub(crate) fn template(&self, key: &Key, name: &str) -> Option<Arc<Offer>> {
        self.may_use(key, name).then(|| self.templates.get(name))?
    }

    pub(crate) fn may_use(&self, key: &Key, template: &str) -> bool {
        if key.id() == FIRST {
            return true;
        }
        let keys = self.shared_with(template);
        keys.contains(EVERY_KEY) || keys.contains(key.id())
    }

    /// The ids of the other keys that may use a template, or `*`.
    pub(crate) fn shared_with(&self, template: &str) -> BTreeSet<String> {
        if self.config.templates.contains_key(template) {
            return [EVERY_KEY.into()].into();
        }
        let shared = lock(&self.shares.by_template).get(template).cloned();
        let current = shared.filter(|record| {
            internal::identity(&self.templates.built, template).as_ref() == Some(&record.identity)
        });
        let mut keys = current.map(|record| record.keys).unwrap_or_default();
        keys.retain(|id| id == EVERY_KEY || self.keys.find(id).is_some());
        keys
    }

    /// Replaces the keys that may use a template. Their sandboxes and snapshots of it go on.
    pub(crate) async fn share(
        self: &Arc<Self>,
        offer: &Offer,
        keys: BTreeSet<String>,
    ) -> Result<()> {
        let name = &offer.name;
        if self.config.templates.contains_key(name) {
            let detail = format!("the config lists {name:?}, and so offers it to every key");
            return Err(Code::Conflict.because(detail));
        }
        for id in keys.iter().filter(|id| *id != EVERY_KEY) {
            self.keys.get(id)?;
        }
        let server = self.clone();
        let template = name.clone();
        detached(async move {
            let built = server.templates.built.clone();
            let name = template.clone();
            let identity =
                spawn_blocking(move || internal::assign_identity(&built, &name)).await??;
            let record = ShareRecord {
                template,
                identity,
                keys,
            };
            server.shares.set(record).await
        })
        .await
    }
}
