//! Decides which keys may use a template.
//!
//! Every key may use the templates that the config lists. Any other template belongs to the first
//! key, which stands for whoever builds on this machine, until that key shares it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use spacelet_vmm::Jail;
use spacelet_vmm::proxy::Network;
use tokio::task::spawn_blocking;

use super::catalog::{Catalog, OfferedTemplate};
use super::shares::{ShareRecord, Shares};
use crate::core::keys::{Key, Keys};
use crate::sync::run_detached;
use crate::{Code, Config, Result};

/// In a list of key ids, this stands for all keys.
const EVERY_KEY: &str = "*";

pub struct Templates {
    pub catalog: Catalog,
    shares: Shares,
    keys: Arc<Keys>,
    /// Replaces the system's network for builds.
    pub(super) network: Option<Arc<dyn Network>>,
    /// Allows one build at a time.
    pub(super) build_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Templates {
    pub fn open(
        data_folder: &Path,
        config: &Config,
        jail: &Jail,
        network: Option<Arc<dyn Network>>,
        keys: Arc<Keys>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            catalog: Catalog::new(config, jail)?,
            shares: Shares::open(data_folder)?,
            keys,
            network,
            build_lock: Arc::default(),
        }))
    }

    /// The template of this name, if `key` may use it.
    pub fn find(&self, key: &Key, name: &str) -> Option<Arc<OfferedTemplate>> {
        if self.may_use(key, name) {
            self.catalog.get(name)
        } else {
            None
        }
    }

    /// The templates that `key` may use, sorted by name.
    pub async fn list(self: &Arc<Self>, key: &Key) -> Result<Vec<Arc<OfferedTemplate>>> {
        let templates = self.clone();
        let mut offered = spawn_blocking(move || templates.catalog.all()).await??;
        offered.retain(|template| self.may_use(key, &template.name));
        Ok(offered)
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
            let identity = spawn_blocking(move || built.assign_identity(&name)).await??;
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

    fn may_use(&self, key: &Key, name: &str) -> bool {
        key.is_first()
            || self.catalog.is_configured(name)
            || self.current_share(name).is_some_and(|share| {
                share.keys.contains(EVERY_KEY) || share.keys.contains(key.id())
            })
    }

    /// The stored share, unless it was made for an earlier template of this name.
    fn current_share(&self, name: &str) -> Option<Arc<ShareRecord>> {
        self.shares
            .get(name)
            .filter(|share| self.catalog.built.identity(name).as_ref() == Some(&share.identity))
    }
}
