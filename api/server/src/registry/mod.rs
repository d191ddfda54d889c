//! The sandboxes and snapshots of all keys. A key finds only its own.
//!
//! Each change runs to its end even if the client leaves, and is on disk when it returns.

mod access;
mod audit;
mod changes;
mod creation;
mod entry;
mod launch;
mod losses;
mod record;
mod resuming;
mod saves;
mod snapshots;
mod tokens;
mod upkeep;

use std::sync::Arc;

use spacelet_vmm::Usage;

pub use self::creation::Spec;
pub use self::entry::{Entry, Lease};
pub use self::record::{Kept, Lifetime, OnTimeout, Record, Snapshot, State};
pub use self::resuming::Resumption;
pub use self::tokens::Reach;
use super::{Code, Key, Problem, Result, Server, lock};

impl Server {
    /// Another key's sandbox is `NotFound`, like one that never was.
    pub(crate) fn find(&self, key: &Key, id: &str) -> Result<Arc<Entry>> {
        (self.lookup(id).filter(|entry| entry.key.id() == key.id())).ok_or_else(|| unknown(id))
    }

    /// For requests that carry a sandbox's token in place of a key. They count against its
    /// key's rate.
    pub(crate) fn find_by_token(
        &self,
        id: &str,
        token: Option<&str>,
        needed: Reach,
    ) -> Result<Arc<Entry>> {
        let entry = self.lookup(id).ok_or_else(|| unknown(id))?;
        let refusal = match token.and_then(|token| entry.reach_of(token)) {
            Some(reach) if reach >= needed => return entry.key.charge().map(|()| entry),
            Some(_) => "this token is for the sandbox's ports, and not for this call",
            None => "the sandbox's token is missing or wrong",
        };
        Err(Code::Unauthorized.because(refusal))
    }

    /// A key's sandboxes, oldest first.
    pub(crate) fn list(&self, key: &Key) -> Vec<Arc<Entry>> {
        let mut entries = self.entries();
        entries.retain(|entry| entry.key.id() == key.id());
        entries.sort_by_cached_key(|entry| entry.read(|record| record.created_at));
        entries
    }

    /// Every key's sandboxes.
    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.entries).values().cloned().collect()
    }

    /// The running sandbox. A paused one is resumed if it allows that, and else is `Paused`.
    pub(crate) async fn lease(self: &Arc<Self>, entry: &Arc<Entry>) -> Result<Lease> {
        self.notice_end(entry).await;
        if let Some(lease) = entry.lend() {
            return Ok(lease);
        }
        // A pause or a resume may be under way.
        drop(entry.turn.lock().await);
        let wakes = entry.read(|record| {
            let lifetime = record.lifetime;
            lifetime.auto_resume || lifetime.idle_timeout_ms.is_some() || record.resumes_at_start
        });
        if wakes && entry.state() == State::Paused {
            self.resume(entry, Resumption::default()).await?;
        }
        entry.lend().ok_or_else(|| entry.absence())
    }

    /// What the host measures of a running sandbox. Asking doesn't count as using it.
    pub(crate) async fn usage(&self, entry: &Entry) -> Result<Usage> {
        let machine = entry.machine().ok_or_else(|| entry.absence())?;
        Ok(machine.usage().await?)
    }

    fn lookup(&self, id: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(id).cloned()
    }
}

fn unknown(id: &str) -> Problem {
    Code::NotFound.because(format!("the sandbox {id:?} was not found"))
}
