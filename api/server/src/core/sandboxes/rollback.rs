//! Takes a sandbox back to one of its snapshots.

use std::sync::Arc;

use spacelet_vmm::{Async, Sandbox};
use tokio::task::spawn_blocking;

use super::changes::PauseReason;
use super::entry::SandboxEntry;
use super::registry::Sandboxes;
use crate::core::lifecycle::LifecycleChange;
use crate::core::records::{RestoreScope, SandboxState, SnapshotRecord, add_millis};
use crate::{Code, Result};

impl Sandboxes {
    /// Replaces the sandbox's guest with that of a snapshot, by default its latest. The sandbox keeps
    /// its id, tokens and settings, and runs afterwards. A failure leaves it as it was.
    pub async fn roll_back(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        snapshot: Option<&str>,
    ) -> Result<Arc<SnapshotRecord>> {
        let snapshot = self.find_own_snapshot(entry, snapshot)?;
        self.with_start_lock(entry, |sandboxes, entry| async move {
            sandboxes.roll_back_locked(&entry, &snapshot).await?;
            Ok(snapshot)
        })
        .await
    }

    fn find_own_snapshot(
        &self,
        entry: &SandboxEntry,
        id_or_name: Option<&str>,
    ) -> Result<Arc<SnapshotRecord>> {
        let Some(id_or_name) = id_or_name else {
            let latest = self.snapshots.taken_of(&entry.key, &entry.id).pop();
            return latest.ok_or_else(|| {
                Code::NotFound.because(format!("the sandbox {} has no snapshot", entry.id))
            });
        };
        let snapshot = self.snapshots.find(&entry.key, id_or_name)?;
        if snapshot.sandbox != entry.id {
            return Err(Code::Conflict.because(format_args!(
                "the snapshot {id_or_name:?} was taken of the sandbox {}, and not of this one; start a new sandbox from it instead",
                snapshot.sandbox
            )));
        }
        Ok(snapshot)
    }

    async fn roll_back_locked(
        &self,
        entry: &SandboxEntry,
        snapshot: &SnapshotRecord,
    ) -> Result<()> {
        entry.check_not_removed()?;
        entry.key.check_valid()?;
        self.snapshots.fetch(snapshot).await?;
        let mut record = entry.record();
        // A running sandbox passes its permit on, so a full server doesn't prevent a rollback.
        let has_mounts = !record.mounts.is_empty() || !self.mounts.common.is_empty();
        let new_permit = match entry.vm() {
            // Two guests must not change the same files, and the new one needs the old one's locks.
            Some(_) if has_mounts => {
                let reason = PauseReason::Requested(RestoreScope::Everything);
                self.pause_keeping_permit_locked(entry, reason).await?
            }
            Some(_) => None,
            None => Some(self.admit_saved(&entry.key, &record).await?),
        };
        let sandbox = match self.start_and_save_locked(entry, snapshot).await {
            Ok(sandbox) => sandbox,
            Err(problem) => {
                drop(new_permit);
                if record.state == SandboxState::Running {
                    _ = self.resume_locked(entry, None, Default::default()).await;
                }
                return Err(problem);
            }
        };

        // Nothing fails from here on, since the earlier save is gone.
        let saves = self.refresh_saves_locked(entry).await;
        record.saves = entry.read(|current| current.saves);
        if record.state != SandboxState::Running {
            record.enter(SandboxState::Running);
            record.reason = None;
            record.deadline = add_millis(record.state_since, record.lifetime.timeout_ms);
        }
        record.cpu = self.cpu();
        record.adapter_data = snapshot.adapter_data.clone();
        if snapshot.restore_scope == RestoreScope::Files {
            record.forget_guest_objects();
        }
        record.set_rollback_point();
        if let Some(old_vm) = entry.replace_vm(record, sandbox, new_permit) {
            _ = spawn_blocking(move || old_vm.kill()).await;
        }
        tracing::info!(
            sandbox = entry.id,
            key = entry.key.id(),
            snapshot = snapshot.id,
            "rolled back"
        );
        self.publish(entry, LifecycleChange::RolledBack);
        // The maintenance task writes the record if this can't.
        let flushed = self.flush_record_locked(entry).await;
        if self.cluster.is_some() {
            // Until it is stored, the death of this server would bring the earlier save back.
            flushed.clone()?;
        }
        let cleaned = self.remove_final_disk_locked(entry).await;
        if let Err(problem) = saves.and(flushed).and(cleaned) {
            tracing::warn!(
                sandbox = entry.id,
                key = entry.key.id(),
                error = problem.detail,
                "cannot update its files after the rollback"
            );
        }
        Ok(())
    }

    /// The save proves that the new guest works. It also replaces the sandbox's last save, from which
    /// a recovery would bring back what the rollback has discarded.
    async fn start_and_save_locked(
        &self,
        entry: &SandboxEntry,
        snapshot: &SnapshotRecord,
    ) -> Result<Sandbox<Async>> {
        let egress = entry.read(|record| record.egress.clone());
        let policy = entry.key.profile.policy(&egress)?;
        let sandbox = self
            .start_saved(entry, snapshot.id.clone(), policy, snapshot.restore_scope)
            .await?;
        sandbox
            .save(&self.saves.store, &entry.id)
            .await
            .map_err(|error| Code::Internal.because(format!("cannot roll back: {error}")))?;
        Ok(sandbox)
    }
}
