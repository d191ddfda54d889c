//! Pauses and removes sandboxes, and changes their settings.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::spawn_blocking;

use super::entry::SandboxEntry;
use super::registry::Sandboxes;
use super::storage::WriteKind;
use crate::Result;
use crate::core::admission::VmPermit;
use crate::core::egress::Egress;
use crate::core::lifecycle::LifecycleChange;
use crate::core::records::{RestoreScope, SandboxRecord, SandboxState, add_millis};
use crate::core::tokens::Tokens;
use crate::sync::{lock, run_detached};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PauseReason {
    /// A client asked, or the sandbox's timeout ended. The scope is for the next resume.
    Requested(RestoreScope),
    /// The pause is skipped if the sandbox is no longer idle.
    Idle,
    ServerShutdown,
}

impl Sandboxes {
    /// Saves the sandbox, with its volumes, and ends its VM. Returns false if it was paused already.
    pub async fn pause(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        scope: RestoreScope,
    ) -> Result<bool> {
        let pause = self.with_lock(entry, |sandboxes, entry| async move {
            sandboxes
                .pause_locked(&entry, PauseReason::Requested(scope))
                .await
        });
        let was_running = pause.await?;
        // Not under the lock: the volume's server may be draining, and waiting for this one to drain.
        let mounts = entry.read(|record| record.mounts.clone());
        self.mounts.store_volumes(&entry.key, &mounts).await?;
        Ok(was_running)
    }

    /// Ends the sandbox, and deletes its record, saves and checkpoints. Its other snapshots stay.
    pub async fn remove(self: &Arc<Self>, entry: &Arc<SandboxEntry>) -> Result<()> {
        let sandboxes = self.clone();
        let entry = entry.clone();
        run_detached(async move {
            entry.inner().is_being_removed = true;
            // A pause holds the lock, and a guest can prolong its pause, so kill that VM first.
            let is_pausing = entry.vm().is_none();
            let kill_handle = entry.inner().kill_handle.take_if(|_| is_pausing);
            if let Some(kill_handle) = kill_handle {
                spawn_blocking(move || kill_handle.kill()).await?;
            }
            let _guard = entry.change_lock.lock().await;
            let removed = sandboxes.remove_locked(&entry).await;
            let mut inner = entry.inner();
            inner.is_being_removed = inner.is_removed;
            removed
        })
        .await
    }

    /// Ends a sandbox whose creation has failed. If its record can't be deleted now, that happens later.
    pub(super) async fn discard(self: &Arc<Self>, entry: &Arc<SandboxEntry>) {
        entry.inner().is_unwanted = true;
        if self.remove(entry).await.is_err() {
            _ = entry.kill_vm().await;
        }
    }

    /// Sets the timeout to end this long from now, or from the next resume.
    pub async fn set_timeout(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        timeout: Duration,
    ) -> Result<()> {
        let timeout_ms = entry.key.profile.timeout_ms(Some(timeout))?;
        self.update(entry, move |record| {
            record.lifetime.timeout_ms = timeout_ms;
            let start = if record.resumes_at_start {
                record.state_since
            } else {
                Timestamp::now()
            };
            record.deadline = add_millis(start, timeout_ms);
        })
        .await
    }

    /// Like [`set_timeout`](Self::set_timeout), but never shortens the time that is left.
    pub async fn extend_timeout(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        timeout: Duration,
    ) -> Result<()> {
        let left = entry.read(|record| record.deadline.duration_since(Timestamp::now()));
        if left.as_secs_f64() < timeout.as_secs_f64() {
            self.set_timeout(entry, timeout).await?;
        }
        Ok(())
    }

    /// Sets how long the sandbox is kept once paused or lost. `None` means its key's maximum.
    pub async fn set_retention(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        retention: Option<Duration>,
    ) -> Result<()> {
        let retention_ms = entry.key.profile.retention_ms(retention)?;
        self.update(entry, move |record| {
            record.lifetime.retention_ms = retention_ms
        })
        .await
    }

    /// Replaces the network policy, and resets the connections that the new policy denies.
    pub async fn set_egress(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        egress: Egress,
    ) -> Result<()> {
        entry.key.profile.checked_policy(&egress)?;
        self.update(entry, |record| record.egress = egress).await
    }

    pub async fn renew_tokens(self: &Arc<Self>, entry: &Arc<SandboxEntry>) -> Result<()> {
        let tokens = Tokens::generate()?;
        self.update(entry, |record| record.tokens = tokens).await
    }

    /// Changes [`SandboxRecord::adapter_data`].
    pub async fn update_adapter_data(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        change: impl FnOnce(&mut serde_json::Value) + Send + 'static,
    ) -> Result<()> {
        self.update(entry, |record| change(&mut record.adapter_data))
            .await
    }

    pub(super) async fn update(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        change: impl FnOnce(&mut SandboxRecord) + Send + 'static,
    ) -> Result<()> {
        self.with_lock(entry, |sandboxes, entry| async move {
            entry.check_not_removed()?;
            let old = entry.record();
            if !old.can_resume() {
                return Err(old.lost_error());
            }
            let mut record = old.clone();
            change(&mut record);
            let Some(vm) = entry.vm() else {
                sandboxes
                    .write_record_locked(&entry, &record, WriteKind::Other)
                    .await?;
                entry.inner().record = record;
                return Ok(());
            };
            if record.egress != old.egress {
                vm.set_policy(entry.key.profile.policy(&record.egress)?);
            }
            // If the server is killed, a rollback takes its settings from the stored record.
            let has_new_settings = record.egress != old.egress
                || record.tokens != old.tokens
                || record.lifetime != old.lifetime;
            entry.inner().record = record;
            if has_new_settings {
                entry.inner().is_dirty = true;
                sandboxes.flush_record_locked(&entry).await?;
            } else if sandboxes.cluster.is_some() {
                // Lists come from the database. Maintenance writes it in a moment.
                entry.inner().is_dirty = true;
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn pause_locked(
        &self,
        entry: &SandboxEntry,
        reason: PauseReason,
    ) -> Result<bool> {
        let permit = self.pause_keeping_permit_locked(entry, reason).await?;
        Ok(permit.is_some())
    }

    /// Returns the permit of the VM that it has ended, if any.
    pub(super) async fn pause_keeping_permit_locked(
        &self,
        entry: &SandboxEntry,
        reason: PauseReason,
    ) -> Result<Option<VmPermit>> {
        self.detect_loss_locked(entry).await?;
        entry.check_not_removed()?;
        if entry.state() == SandboxState::Lost {
            return Err(entry.not_running_error());
        }
        // The VM leaves the entry, so that new requests wait for the outcome of the pause.
        let running = {
            let mut inner = entry.inner();
            let should_pause = reason != PauseReason::Idle || inner.is_idle();
            inner.vm.take_if(|_| should_pause)
        };
        let Some((vm, permit)) = running else {
            if let PauseReason::Requested(_) = reason {
                let mut inner = entry.inner();
                inner.is_dirty |= mem::take(&mut inner.record.resumes_at_start);
            }
            return self.flush_record_locked(entry).await.map(|()| None);
        };
        if let Err(error) = vm.pause(&self.saves.store, &entry.id).await {
            entry.inner().vm = Some((vm, permit));
            entry.count_disk_layers();
            self.detect_loss_locked(entry).await?;
            return Err(error.into());
        }
        self.refresh_saves_locked(entry).await?;
        {
            let mut inner = entry.inner();
            inner.record.enter(SandboxState::Paused);
            inner.record.at_last_save = None;
            inner.record.resumes_at_start = reason == PauseReason::ServerShutdown;
            if let PauseReason::Requested(scope) = reason {
                inner.record.restore_scope = scope;
            }
            inner.is_dirty = true;
        }
        self.publish(entry, LifecycleChange::Paused);
        self.flush_record_locked(entry).await?;
        tracing::info!(sandbox = entry.id, key = entry.key.id(), "paused");
        Ok(Some(permit))
    }

    pub(super) async fn remove_locked(&self, entry: &SandboxEntry) -> Result<()> {
        if entry.is_released() {
            return Err(entry.not_running_error());
        }
        if entry.inner().is_removed {
            return Ok(());
        }
        // A failing disk must leave no VM running, but an outage of the database must change nothing.
        let record_removed = self.delete_record_locked(entry).await;
        if self.cluster.is_some() {
            record_removed.clone()?;
        }
        entry.inner().is_removed = true;
        lock(&self.by_id).remove(&entry.id);
        entry.kill_vm().await?;
        entry.inner().claims.clear();
        self.publish(entry, LifecycleChange::Removed);
        record_removed?;
        tracing::info!(sandbox = entry.id, key = entry.key.id(), "removed");
        self.remove_final_disk_locked(entry).await?;
        self.saves.remove(entry.key.id(), &entry.id).await?;
        for checkpoint in self.snapshots.checkpoints_of(&entry.key, &entry.id) {
            self.snapshots.remove(checkpoint).await?;
        }
        Ok(())
    }
}
