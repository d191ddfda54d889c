//! What becomes of a key's sandboxes and snapshots when it is revoked, rotated or purged.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::tokens::Tokens;
use super::{Entry, Kept};
use crate::keys::FIRST;
use crate::{Code, Key, Result, Server, detached};

const CHANGES_AT_ONCE: usize = 8;

impl Server {
    /// Ends all access by a key and by its sandboxes' tokens. It ends the key's runs, pauses its
    /// sandboxes, and deletes nothing.
    pub(crate) async fn revoke(self: &Arc<Self>, key: Arc<Key>) -> Result<()> {
        let server = self.clone();
        detached(async move {
            let _changing = key.changing.lock().await;
            server.check_changeable(&key)?;
            let stored = server.keys.revoke(&key).await;
            let pause = async |server: Arc<Self>, entry| {
                server.pause(&entry, Kept::Everything).await.map(drop)
            };
            let paused = server.change_each(server.list(&key), pause).await;
            stored?;
            paused.map_err(|problem| {
                Code::Internal.because(format_args!(
                    "the key is revoked, but a sandbox of its could not be paused yet: {problem}"
                ))
            })
        })
        .await
    }

    /// Gives a key a new secret, which it returns, and its sandboxes new tokens.
    pub(crate) async fn rotate(self: &Arc<Self>, key: Arc<Key>) -> Result<String> {
        let server = self.clone();
        detached(async move {
            let _changing = key.changing.lock().await;
            server.check_changeable(&key)?;
            // The old tokens must not come back to life with the key.
            if key.is_revoked() {
                server.renew_tokens(&key).await?;
                return server.keys.replace_secret(&key).await;
            }
            // The old secret must not be able to read the new tokens.
            let secret = server.keys.replace_secret(&key).await?;
            server.renew_tokens(&key).await?;
            Ok(secret)
        })
        .await
    }

    /// Deletes a key, with its sandboxes and snapshots.
    pub(crate) async fn purge(self: &Arc<Self>, key: Arc<Key>) -> Result<()> {
        let server = self.clone();
        detached(async move {
            let _changing = key.changing.lock().await;
            server.check_changeable(&key)?;
            // A full disk may refuse the record, and must not stop the purge that would free it.
            _ = server.keys.revoke(&key).await;
            server.replays.forget(&key);
            let remove = async |server: Arc<Self>, entry| server.remove(&entry).await;
            let mut outcome = server.change_each(server.list(&key), remove).await;
            for snapshot in server.snapshots(&key) {
                outcome = outcome.and(server.remove_snapshot(&snapshot).await);
            }
            outcome?;
            // Last, so that a purge that was cut short can be repeated.
            server.keys.delete(&key).await
        })
        .await
    }

    fn check_changeable(&self, key: &Key) -> Result<()> {
        if key.id() == FIRST {
            return Err(Code::Conflict.because(
                "the first key can only be replaced, by a start with another SPACELET_API_KEY",
            ));
        }
        // It may have been purged meanwhile.
        self.keys.get(key.id()).map(drop)
    }

    async fn renew_tokens(self: &Arc<Self>, key: &Key) -> Result<()> {
        let renew = async |server: Arc<Self>, entry| {
            let tokens = Tokens::generate()?;
            server.amend(&entry, |record| record.tokens = tokens).await
        };
        self.change_each(self.list(key), renew).await
    }

    /// Goes on after a failure, and returns the first. A sandbox that is gone or lost is none.
    async fn change_each<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        entries: Vec<Arc<Entry>>,
        change: impl Fn(Arc<Self>, Arc<Entry>) -> F,
    ) -> Result<()> {
        let changes = Vec::from_iter(entries.into_iter().map(|entry| change(self.clone(), entry)));
        let mut outcomes = stream::iter(changes).buffer_unordered(CHANGES_AT_ONCE);
        let mut first_failure = None;
        while let Some(outcome) = outcomes.next().await {
            let failure = outcome
                .err()
                .filter(|problem| !matches!(problem.code, Code::NotFound | Code::Lost));
            first_failure = first_failure.or(failure);
        }
        first_failure.map_or(Ok(()), Err)
    }
}
