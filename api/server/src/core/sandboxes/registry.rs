//! Finds the sandboxes that this server holds.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use spacelet_cluster::NamedLocks;

use super::entry::{SandboxEntry, SandboxParts, not_found};
use crate::core::admission::Admission;
use crate::core::cluster::Cluster;
use crate::core::events::EventBus;
use crate::core::keys::{Key, Keys};
use crate::core::launcher::Launcher;
use crate::core::lifecycle::{LifecycleChange, LifecycleEvent};
use crate::core::mounts::Mounts;
use crate::core::record_store::{RecordStore, Stores};
use crate::core::records::{SandboxRecord, VmSize};
use crate::core::saves::{FINAL_DISK_SUFFIX, SaveStore, final_disk_name};
use crate::core::snapshots::Snapshots;
use crate::core::templates::Templates;
use crate::core::tokens::TokenScope;
use crate::sync::{lock, run_detached};
use crate::{Code, Result};

pub const KIND: &str = "sandboxes";

pub struct Sandboxes {
    pub(super) by_id: Mutex<BTreeMap<String, Arc<SandboxEntry>>>,
    /// A single server's.
    pub(super) records: RecordStore,
    pub(super) cluster: Option<Arc<Cluster>>,
    /// By id. Held while this server takes a sandbox, and while it forgets one.
    pub(super) taking_locks: NamedLocks,
    pub(super) keys: Arc<Keys>,
    pub(super) admission: Arc<Admission>,
    pub(super) templates: Arc<Templates>,
    pub(super) snapshots: Arc<Snapshots>,
    pub(super) mounts: Arc<Mounts>,
    pub(in crate::core) saves: Arc<SaveStore>,
    pub launcher: Launcher,
    pub events: EventBus,
}

impl Sandboxes {
    pub fn new(
        stores: &Stores,
        admission: Arc<Admission>,
        templates: Arc<Templates>,
        snapshots: Arc<Snapshots>,
        mounts: Arc<Mounts>,
        saves: Arc<SaveStore>,
        launcher: Launcher,
    ) -> Result<Arc<Self>> {
        let keys = templates.keys.clone();
        Ok(Arc::new(Self {
            by_id: Mutex::default(),
            records: stores.records(KIND)?,
            cluster: stores.cluster.clone(),
            taking_locks: NamedLocks::default(),
            events: EventBus::new(stores.cluster.clone(), keys.clone()),
            keys,
            admission,
            templates,
            snapshots,
            mounts,
            saves,
            launcher,
        }))
    }

    /// Reads the stored records. A sandbox that was running when the server died is now lost.
    pub fn load(&self) -> Result<()> {
        let Some(records) = self.records.local() else {
            // What an earlier server has left here are copies, which may be outdated.
            for name in self.saves.store.names()? {
                self.saves.store.remove(&name)?;
            }
            self.saves.measure_free_space(0);
            return Ok(());
        };
        for mut record in records.load::<SandboxRecord>()? {
            let Ok(key) = self.keys.get(&record.key) else {
                tracing::warn!(
                    sandbox = record.id,
                    key = record.key,
                    "its key is missing, so it is left on disk"
                );
                continue;
            };
            record.saves = self.saves.read_status(key.id(), &record.id);
            let was_running = record.mark_lost_with_server();
            if was_running {
                tracing::warn!(
                    sandbox = record.id,
                    key = record.key,
                    reason = record.reason,
                    "lost"
                );
                records.put(&record.id, &record)?;
            }
            let parts = SandboxParts {
                claims: self.mounts.claim_recorded(key.id(), &record.mounts),
                ..SandboxParts::default()
            };
            let entry = SandboxEntry::new(key, record, parts, None);
            if was_running {
                self.publish(&entry, LifecycleChange::Lost);
            }
            lock(&self.by_id).insert(entry.id.clone(), entry);
        }
        for name in self.saves.store.names()? {
            let id = name.strip_suffix(FINAL_DISK_SUFFIX).unwrap_or(&name);
            if self.get(id).is_none() && !self.snapshots.contains(&name) {
                tracing::warn!(
                    name,
                    "no record names this folder in saved/, so it may be deleted"
                );
            }
        }
        self.saves.measure_free_space(0);
        Ok(())
    }

    /// Another key's sandbox is `NotFound`, like a sandbox that never existed.
    pub fn find(&self, key: &Key, id: &str) -> Result<Arc<SandboxEntry>> {
        self.get(id)
            .filter(|entry| entry.key.id() == key.id())
            .inspect(|entry| name_in_log(entry))
            .ok_or_else(|| not_found(id))
    }

    /// Whichever key owns it.
    pub fn find_any(&self, id: &str) -> Result<Arc<SandboxEntry>> {
        self.get(id)
            .inspect(|entry| name_in_log(entry))
            .ok_or_else(|| not_found(id))
    }

    /// Tells those who follow the sandbox's key, or all keys, of a change that has been made.
    pub(super) fn publish(&self, entry: &SandboxEntry, change: LifecycleChange) {
        let event = entry.read(|record| LifecycleEvent {
            position: 0,
            time: Timestamp::now(),
            change,
            sandbox: record.id.clone(),
            key: record.key.clone(),
            template: record.template.clone(),
            reason: record
                .reason
                .clone()
                .filter(|_| change == LifecycleChange::Lost),
        });
        self.events.publish(event, &entry.key);
    }

    /// For a request that carries a sandbox's token in place of a key. The request counts against
    /// the rate limit of the sandbox's key.
    pub fn find_by_token(
        &self,
        id: &str,
        token: Option<&str>,
        needed: TokenScope,
    ) -> Result<Arc<SandboxEntry>> {
        let entry = self.find_any(id)?;
        tracing::Span::current().record("key", entry.key.id());
        let is_public =
            entry.key.profile.settings.public_ports && entry.read(|record| record.has_public_ports);
        let public_scope = (is_public && needed == TokenScope::Ports).then_some(needed);
        match token
            .and_then(|token| entry.scope_of(token))
            .or(public_scope)
        {
            Some(scope) if scope >= needed => entry.key.admit_request().map(|()| entry),
            Some(_) => Err(Code::Unauthorized
                .because("this token is for the sandbox's ports, and not for this call")),
            None => Err(Code::Unauthorized.because("the sandbox's token is missing or wrong")),
        }
    }

    /// A key's sandboxes on this server, oldest first.
    pub fn list(&self, key: &Key) -> Vec<Arc<SandboxEntry>> {
        let mut entries = self.all();
        entries.retain(|entry| entry.key.id() == key.id());
        entries.sort_by_cached_key(|entry| entry.read(|record| record.created_at));
        entries
    }

    /// Every key's sandboxes on this server.
    pub fn all(&self) -> Vec<Arc<SandboxEntry>> {
        lock(&self.by_id).values().cloned().collect()
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<SandboxEntry>> {
        lock(&self.by_id).get(id).cloned()
    }

    /// Runs `change` to its end with the sandbox's change lock held, even if the client disconnects.
    pub(super) async fn with_lock<
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    >(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        change: impl FnOnce(Arc<Self>, Arc<SandboxEntry>) -> F,
    ) -> Result<T> {
        let change = change(self.clone(), entry.clone());
        let entry = entry.clone();
        run_detached(async move {
            let _guard = entry.change_lock.lock().await;
            change.await
        })
        .await
    }

    /// Files that were deleted from a volume count until it is measured, and must not keep VMs from starting.
    pub(super) async fn measure_volumes_if_short(
        &self,
        key: &Key,
        count: u32,
        size: VmSize,
    ) -> Result<()> {
        if self.admission.has_disk(key, count, size) {
            return Ok(());
        }
        self.mounts.volumes.measure(key).await
    }

    /// Updates the record and the disk ledger after the sandbox's saves have changed.
    pub(super) async fn refresh_saves_locked(&self, entry: &SandboxEntry) -> Result<()> {
        let key = entry.key.clone();
        let id = entry.id.clone();
        let status = self
            .saves
            .blocking(move |saves| saves.read_status(key.id(), &id))
            .await?;
        let mut inner = entry.inner();
        inner.record.saves = status;
        inner.has_new_saves = true;
        Ok(())
    }

    pub(super) async fn remove_final_disk_locked(&self, entry: &SandboxEntry) -> Result<()> {
        if entry.read(|record| record.saves.has_final_disk) {
            self.saves
                .remove(entry.key.id(), &final_disk_name(&entry.id))
                .await?;
            let mut inner = entry.inner();
            inner.record.saves.has_final_disk = false;
            inner.is_dirty |= self.cluster.is_some();
        }
        Ok(())
    }
}

/// Adds the sandbox's id to the log lines of the current request.
fn name_in_log(entry: &SandboxEntry) {
    tracing::Span::current().record("sandbox", &entry.id);
}
