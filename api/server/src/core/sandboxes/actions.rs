//! Changes that the server makes to a key's sandboxes, whichever servers hold them.

use std::sync::Arc;

use derive_more::Display;
use serde::Deserialize;
use spacelet_cluster::SandboxFilter;

use super::holding::Search;
use super::registry::Sandboxes;
use crate::Result;
use crate::core::cluster::Location;
use crate::core::keys::Key;
use crate::core::records::{RestoreScope, SandboxRecord};

/// Its name is part of a route of the link between servers.
#[derive(Clone, Copy, Debug, Deserialize, Display)]
pub enum SandboxAction {
    Pause,
    RenewTokens,
    Remove,
    RemoveIfDisposable,
}

impl Sandboxes {
    /// The ids of a key's sandboxes.
    pub(in crate::core) async fn ids_of(&self, key: &Key) -> Result<Vec<String>> {
        let Some(cluster) = &self.cluster else {
            return Ok(self
                .list(key)
                .iter()
                .map(|entry| entry.id.clone())
                .collect());
        };
        let filter = SandboxFilter {
            key: Some(key.id().into()),
            ..SandboxFilter::default()
        };
        Ok(cluster.database.sandbox_ids(&filter).await?)
    }

    /// Does nothing if there is no such sandbox.
    pub async fn apply(self: &Arc<Self>, id: &str, action: SandboxAction) -> Result<()> {
        let entry = match (self.locate(id, Search::default()).await?, &self.cluster) {
            (Some(Location::Here(entry)), _) => entry,
            (Some(Location::Elsewhere(peer)), Some(cluster)) => {
                let path = format!("/cluster/sandboxes/{id}/{action}");
                return cluster.link.call(&peer, &path).await;
            }
            _ => return Ok(()),
        };
        match action {
            SandboxAction::Pause => self.pause(&entry, RestoreScope::Everything).await.map(drop),
            SandboxAction::RenewTokens => self.renew_tokens(&entry).await,
            SandboxAction::Remove => self.remove(&entry).await,
            SandboxAction::RemoveIfDisposable => {
                self.with_lock(&entry, |sandboxes, entry| async move {
                    // The sandbox may have been recovered during the wait for its lock.
                    if entry.read(SandboxRecord::is_disposable) {
                        sandboxes.remove_locked(&entry).await?;
                    }
                    Ok(())
                })
                .await
            }
        }
    }
}
