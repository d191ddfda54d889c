//! Marks a sandbox as lost when its guest has ended, and saves its disk.

use std::sync::Arc;

use spacelet_vmm::Error;

use super::entry::SandboxEntry;
use super::registry::Sandboxes;
use crate::Result;
use crate::core::keys::Key;
use crate::core::lifecycle::LifecycleChange;
use crate::core::records::SandboxState;
use crate::core::saves::final_disk_name;

impl Sandboxes {
    /// Like [`find`](Self::find), but a sandbox whose guest has just ended is already lost.
    pub async fn find_current(self: &Arc<Self>, key: &Key, id: &str) -> Result<Arc<SandboxEntry>> {
        let entry = self.find(key, id)?;
        self.detect_loss(&entry).await;
        Ok(entry)
    }

    /// If the guest has ended, the sandbox is lost or removed by the time this returns.
    pub async fn detect_loss(self: &Arc<Self>, entry: &Arc<SandboxEntry>) {
        if entry.guest_has_ended() {
            // If the record can't be written, the maintenance task retries and logs the error.
            _ = self
                .with_lock(entry, |sandboxes, entry| async move {
                    sandboxes.detect_loss_locked(&entry).await
                })
                .await;
        }
    }

    /// The VM stays in the entry until the record has changed, so that other requests see the ended
    /// guest and wait for the lock.
    pub(super) async fn detect_loss_locked(&self, entry: &SandboxEntry) -> Result<()> {
        let Some(vm) = entry
            .vm()
            .filter(|vm| vm.has_ended() && !entry.inner().is_being_removed && !entry.is_released())
        else {
            return Ok(());
        };
        let reason = match vm.usage().await {
            Err(Error::Stopped { reason, .. }) => reason.to_string(),
            _ => "its guest ended".into(),
        };
        tracing::warn!(sandbox = entry.id, key = entry.key.id(), reason, "lost");
        let save_disk = async {
            // If this save fails, the disk of an earlier loss must not be mistaken for it.
            self.remove_final_disk_locked(entry).await?;
            vm.save_disk(&self.saves.store, &final_disk_name(&entry.id))
                .await?;
            self.refresh_saves_locked(entry).await
        };
        if let Err(problem) = save_disk.await {
            tracing::warn!(
                sandbox = entry.id,
                key = entry.key.id(),
                error = problem.detail,
                "its disk is not kept"
            );
        }
        {
            let mut inner = entry.inner();
            inner.record.enter(SandboxState::Lost);
            inner.record.reason = Some(reason);
            inner.is_dirty = true;
        }
        self.publish(entry, LifecycleChange::Lost);
        entry.kill_vm().await?;
        self.flush_record_locked(entry).await
    }
}
