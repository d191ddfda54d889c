//! Revokes, rotates and purges a key, together with all that it owns.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::keys::Key;
use super::sandboxes::SandboxAction;
use super::server::Server;
use crate::sync::run_detached;
use crate::{Code, Result};

const MAX_CONCURRENT_CHANGES: usize = 8;

impl Server {
    /// Ends all access by a key and by its sandboxes' tokens. Ends the key's runs, pauses its
    /// sandboxes, and deletes only its webhooks, which whoever had the secret may have added.
    pub(crate) async fn revoke_key(self: &Arc<Self>, key: &Arc<Key>) -> Result<()> {
        self.with_key_locked(key, async |server: Arc<Self>, key: Arc<Key>| {
            let stored = server.keys.revoke(&key).await;
            if !key.is_revoked() {
                return stored;
            }
            let stored = stored.and(server.webhooks.remove_all(&key).await);
            let paused = server.for_each_sandbox(&key, SandboxAction::Pause).await;
            stored?;
            paused.map_err(|problem| {
                let is_outage = problem.code == Code::Unavailable;
                let code = if is_outage {
                    problem.code
                } else {
                    Code::Internal
                };
                code.because(format_args!(
                    "the key is revoked, but a sandbox of its could not be paused yet: {problem}"
                ))
            })
        })
        .await
    }

    pub(crate) async fn set_admin(self: &Arc<Self>, key: &Arc<Key>, is_admin: bool) -> Result<()> {
        self.with_key_locked(key, async move |server: Arc<Self>, key: Arc<Key>| {
            server.keys.set_admin(&key, is_admin).await
        })
        .await
    }

    /// Gives a key a new secret, which it returns, and gives the key's sandboxes new tokens.
    pub(crate) async fn rotate_key(self: &Arc<Self>, key: &Arc<Key>) -> Result<String> {
        self.with_key_locked(key, async |server: Arc<Self>, key: Arc<Key>| {
            let renew = SandboxAction::RenewTokens;
            // The addresses of uploads are tokens too.
            server.builds.uploads.remove_all(&key);
            // The tokens come first, or the old ones would become valid again with the key.
            if key.is_revoked() {
                server.for_each_sandbox(&key, renew).await?;
                return server.keys.replace_secret(&key).await;
            }
            // The secret comes first, or the old one could read the new tokens.
            let secret = server.keys.replace_secret(&key).await?;
            server.for_each_sandbox(&key, renew).await?;
            Ok(secret)
        })
        .await
    }

    /// Deletes a key, with its sandboxes, snapshots, templates and volumes.
    pub(crate) async fn purge_key(self: &Arc<Self>, key: &Arc<Key>) -> Result<()> {
        self.with_key_locked(key, async |server: Arc<Self>, key: Arc<Key>| {
            if server.cluster.is_some() {
                // While the other servers learn of the revocation, they would pause and upload these.
                server.for_each_sandbox(&key, SandboxAction::Remove).await?;
            }
            // A full disk may refuse the record, and must not stop the purge that would free it.
            let stored = server.keys.revoke(&key).await;
            if server.cluster.is_some() {
                stored?;
            }
            let mut outcome = server.for_each_sandbox(&key, SandboxAction::Remove).await;
            server.catch_up().await?;
            for snapshot in server.snapshots.list(&key) {
                outcome = outcome.and(server.snapshots.remove(snapshot).await);
            }
            outcome = outcome.and(server.templates.owned.remove_all(&key).await);
            outcome = outcome.and(server.webhooks.remove_all(&key).await);
            server.builds.remove_all(&key);
            outcome.and(server.volumes().remove_all(key.clone()).await)?;
            // The key goes last, so that an interrupted purge can be repeated.
            server.keys.delete(&key).await
        })
        .await
    }

    /// Runs `change` to its end with the key's change lock held, even if the client disconnects.
    async fn with_key_locked<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        key: &Arc<Key>,
        change: impl FnOnce(Arc<Self>, Arc<Key>) -> F,
    ) -> Result<T> {
        if key.is_first() {
            return Err(Code::Conflict.because(
                "the first key can only be replaced, by a start with another SPACELET_API_KEY",
            ));
        }
        let change = change(self.clone(), key.clone());
        let keys = self.keys.clone();
        let key = key.clone();
        run_detached(async move {
            let _guard = key.change_lock.lock().await;
            // The key may have been purged during the wait.
            keys.get(key.id())?;
            change.await
        })
        .await
    }

    /// Changes all of a key's sandboxes even if some fail, and returns the first failure.
    /// A sandbox that is removed or lost doesn't count as a failure.
    async fn for_each_sandbox(&self, key: &Key, action: SandboxAction) -> Result<()> {
        let changes = self.sandboxes.ids_of(key).await?.into_iter().map(|id| {
            let sandboxes = self.sandboxes.clone();
            async move { sandboxes.apply(&id, action).await }
        });
        let changes = Vec::from_iter(changes);
        let outcomes = stream::iter(changes).buffer_unordered(MAX_CONCURRENT_CHANGES);
        for outcome in outcomes.collect::<Vec<_>>().await {
            if let Err(problem) = outcome
                && !matches!(problem.code, Code::NotFound | Code::Lost)
            {
                return Err(problem);
            }
        }
        Ok(())
    }
}
