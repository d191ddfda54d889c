//! Decides which keys may use a template.
//!
//! Every key may use the templates that the config lists. This machine's other templates belong to
//! the first key, which stands for whoever builds here, until that key shares them. A key's own
//! template is for that key alone, and hides any other of its name.
//!
//! In a cluster, whatever the first key builds is its own template, and it may share those.

use std::collections::BTreeSet;
use std::sync::Arc;

use spacelet_vmm::Jail;
use tokio::task::spawn_blocking;

use super::catalog::Catalog;
use super::offered::OfferedTemplate;
use super::owned::{DEFAULT_TAG, OwnedTemplates, TemplateRecord, split_tag};
use super::shares::{ShareRecord, Shares};
use crate::core::disk_ledger::DiskLedger;
use crate::core::keys::{FIRST_KEY_ID, Key, Keys};
use crate::core::record_store::Stores;
use crate::sync::run_detached;
use crate::{Code, Config, Result};

/// In a list of key ids, this stands for all keys.
const EVERY_KEY: &str = "*";

pub struct Templates {
    pub catalog: Arc<Catalog>,
    pub owned: Arc<OwnedTemplates>,
    pub(in crate::core) shares: Shares,
    pub(in crate::core) keys: Arc<Keys>,
    is_in_cluster: bool,
}

impl Templates {
    pub fn open(
        stores: &Stores,
        config: &Config,
        jail: &Jail,
        ledger: Arc<DiskLedger>,
        keys: Arc<Keys>,
    ) -> Result<Arc<Self>> {
        let catalog = Arc::new(Catalog::new(config, jail)?);
        Ok(Arc::new(Self {
            owned: OwnedTemplates::open(stores, catalog.clone(), ledger)?,
            catalog,
            shares: Shares::open(stores)?,
            is_in_cluster: stores.cluster.is_some(),
            keys,
        }))
    }

    /// The template that `NAME[:TAG]` names, if `key` may use it. A key's own template can still be
    /// opened after it has been rebuilt or removed.
    pub fn find(&self, key: &Key, reference: &str) -> Option<Arc<OfferedTemplate>> {
        let (name, tag) = split_tag(reference);
        if self.owned.get(key, name).is_some() {
            Some(self.catalog.cached(self.owned.claim(key, name, tag)?))
        } else if let Some((first, _)) = self
            .shareable(name)
            .filter(|_| self.is_shared_with(key, name))
        {
            Some(self.catalog.cached(self.owned.claim(&first, name, tag)?))
        } else if self.may_use(key, reference) {
            self.catalog.get(reference)
        } else {
            None
        }
    }

    /// The templates that `key` may use, sorted by name.
    pub async fn list(self: &Arc<Self>, key: &Key) -> Result<Vec<Arc<OfferedTemplate>>> {
        let templates = self.clone();
        let mut offered = spawn_blocking(move || templates.catalog.all()).await??;
        let mut records = self.owned.list(key);
        for name in self.shares.names() {
            if self.owned.get(key, &name).is_none() && self.is_shared_with(key, &name) {
                records.extend(self.shareable(&name).map(|(_, record)| record));
            }
        }
        let hidden = BTreeSet::from_iter(records.iter().map(|record| &record.name));
        offered.retain(|template| {
            self.may_use(key, &template.name) && !hidden.contains(&template.name)
        });
        for record in records {
            for (tag, build) in &record.tags {
                let name = match tag.as_str() {
                    DEFAULT_TAG => record.name.clone(),
                    _ => format!("{}:{tag}", record.name),
                };
                offered.push(self.owned.unclaimed(&name, build).into());
            }
        }
        offered.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(offered)
    }

    /// Whether the first key can share a template that it has found.
    pub fn can_share(&self, template: &OfferedTemplate) -> bool {
        !template.is_owned() || self.shareable(&template.name).is_some()
    }

    /// The ids of the other keys that may use a template, or `*`.
    pub fn shared_with(&self, name: &str) -> BTreeSet<String> {
        if self.catalog.is_configured(name) {
            return [EVERY_KEY.into()].into();
        }
        let share = self.current_share(name);
        let ids = share.iter().flat_map(|share| &share.keys);
        ids.filter(|id| *id == EVERY_KEY || self.keys.get(id).is_ok())
            .cloned()
            .collect()
    }

    /// Replaces the keys that may use a template. Existing sandboxes and snapshots are not affected.
    pub async fn share(self: &Arc<Self>, name: String, keys: BTreeSet<String>) -> Result<()> {
        if self.catalog.is_configured(&name) {
            return Err(Code::Conflict.because(format!(
                "the config lists {name:?}, and so offers it to every key"
            )));
        }
        for id in keys.iter().filter(|id| *id != EVERY_KEY) {
            self.keys.get(id)?;
        }
        let templates = self.clone();
        run_detached(async move {
            let built = templates.catalog.built.clone();
            let template = name.clone();
            let identity = match templates.shareable(&name) {
                Some((_, record)) => record.identity(),
                None => spawn_blocking(move || built.assign_identity(&name)).await??,
            };
            templates
                .shares
                .set(ShareRecord {
                    template,
                    identity,
                    keys,
                })
                .await
        })
        .await
    }

    /// Removes a built template, or one tag of it. Its sandboxes and their snapshots are not affected.
    pub async fn remove(self: &Arc<Self>, key: &Key, reference: String) -> Result<()> {
        self.check_may_build(key)?;
        match reference.split_once(':') {
            Some((name, tag)) => return self.owned.remove_tags(key, name, vec![tag.into()]).await,
            None if !self.is_machines(key, &reference) => {
                return self.owned.remove(key, &reference).await;
            }
            None => {}
        }
        let catalog = self.catalog.clone();
        spawn_blocking(move || {
            catalog.built.remove(&reference)?;
            // The lookup closes the opened template, which is now outdated.
            catalog.get(&reference);
            Ok(())
        })
        .await?
    }

    /// Whether `key` builds and removes `name` among this machine's templates, and not among its own.
    pub(super) fn is_machines(&self, key: &Key, name: &str) -> bool {
        !self.is_in_cluster && key.is_first() && self.owned.get(key, name).is_none()
    }

    pub fn check_may_build(&self, key: &Key) -> Result<()> {
        if !self.catalog.allows_builds {
            return Err(Code::Forbidden
                .because("the server's config must have allow_builds = true for this"));
        }
        if key.profile.settings.builds == 0 {
            return Err(Code::Forbidden.because("this key's profile allows no builds"));
        }
        Ok(())
    }

    fn may_use(&self, key: &Key, name: &str) -> bool {
        key.is_first() || self.catalog.is_configured(name) || self.is_shared_with(key, name)
    }

    fn is_shared_with(&self, key: &Key, name: &str) -> bool {
        self.current_share(name)
            .is_some_and(|share| share.keys.contains(EVERY_KEY) || share.keys.contains(key.id()))
    }

    /// The stored share, unless it was made for an earlier template of this name.
    fn current_share(&self, name: &str) -> Option<Arc<ShareRecord>> {
        let share = self.shares.get(name)?;
        let identity = match self.shareable(name) {
            Some((_, record)) => record.identity(),
            None => self.catalog.built.identity(name)?,
        };
        (identity == share.identity).then_some(share)
    }

    /// In a cluster, the first key and its own template of this name.
    fn shareable(&self, name: &str) -> Option<(Arc<Key>, Arc<TemplateRecord>)> {
        let first = self
            .keys
            .get(FIRST_KEY_ID)
            .ok()
            .filter(|_| self.is_in_cluster)?;
        let record = self.owned.get(&first, name)?;
        (record.name == name).then_some((first, record))
    }
}
