//! Lets resumed sandboxes that descend from one template share a zygote.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use spacelet_error::{Result, lock};
use spacelet_worker::supervisor::{Jail, Zygote};

use super::manifest::StoredBase;
use super::{SandboxSource, TemplateBase};
use crate::network::Gateway;

/// The zygote and the gateway of each template base that is in use. It keeps none of them alive.
#[derive(Debug, Default)]
pub(super) struct ZygoteCache(Mutex<HashMap<(StoredBase, Jail), WeakShared>>);

/// What the sandboxes of one template base share.
pub(super) struct Shared {
    pub(super) base: Arc<TemplateBase>,
    pub(super) zygote: Arc<Zygote>,
    pub(super) gateway: Arc<Gateway>,
}

#[derive(Debug)]
struct WeakShared {
    base: Weak<TemplateBase>,
    zygote: Weak<Zygote>,
    gateway: Weak<Gateway>,
}

impl ZygoteCache {
    /// Lets sandboxes that were saved on `base` resume on `source`'s zygote, unless `base` already
    /// has a zygote.
    pub(super) fn offer(&self, base: &StoredBase, source: &SandboxSource) {
        let _ = self.get_or_start(base, &source.zygote.jail, &source.chain.base, || {
            Ok(Shared {
                base: source.chain.base.clone(),
                zygote: source.zygote.clone(),
                gateway: source.gateway.clone(),
            })
        });
    }

    /// What is running for `base` and `jail`, or else what `start` returns. `verified` holds the
    /// files of `base` that the caller has just saved or opened.
    pub(super) fn get_or_start(
        &self,
        base: &StoredBase,
        jail: &Jail,
        verified: &TemplateBase,
        start: impl FnOnce() -> Result<Shared>,
    ) -> Result<Shared> {
        let key = (base.clone(), jail.clone());
        let mut entries = lock(&self.0);
        entries.retain(|_, entry| entry.base.strong_count() > 0);
        // A running zygote's files need not be the store's, and may have been damaged since it
        // started.
        if let Some(shared) = entries.get(&key).and_then(WeakShared::upgrade)
            && shared.base.is_intact(verified)
        {
            return Ok(shared);
        }
        let shared = start()?;
        let entry = WeakShared {
            base: Arc::downgrade(&shared.base),
            zygote: Arc::downgrade(&shared.zygote),
            gateway: Arc::downgrade(&shared.gateway),
        };
        entries.insert(key, entry);
        Ok(shared)
    }
}

impl WeakShared {
    fn upgrade(&self) -> Option<Shared> {
        Some(Shared {
            base: self.base.upgrade()?,
            zygote: self.zygote.upgrade()?,
            gateway: self.gateway.upgrade()?,
        })
    }
}
