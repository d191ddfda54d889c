//! Resumes paused sandboxes, and recovers lost ones.

use std::sync::Arc;
use std::time::Duration;

use spacelet_vmm::proxy::Policy;
use spacelet_vmm::{Async, Sandbox};
use tokio::time::timeout;

use super::entry::{Lease, SandboxEntry};
use super::registry::Sandboxes;
use super::storage::WriteKind;
use crate::core::admission::{StartKind, VmPermit};
use crate::core::keys::Key;
use crate::core::lifecycle::LifecycleChange;
use crate::core::records::{RestoreScope, SandboxRecord, SandboxState, add_millis};
use crate::core::saves::final_disk_name;
use crate::sync::run_detached;
use crate::{Code, Result};

#[derive(Clone, Copy, Default)]
pub struct ResumeOptions {
    /// The default is the sandbox's previous timeout.
    pub timeout: Option<Duration>,
    /// With `Files`, a lost sandbox boots on the disk that its guest left.
    pub restore_scope: RestoreScope,
    /// Takes a lost sandbox back to its last save instead.
    pub rolls_back: bool,
}

impl Sandboxes {
    /// Leases the running sandbox. A paused sandbox is resumed if its settings allow that, and
    /// otherwise the error is `Paused`.
    pub async fn lease(self: &Arc<Self>, entry: &Arc<SandboxEntry>) -> Result<Lease> {
        self.detect_loss(entry).await;
        if let Some(lease) = entry.try_lease() {
            return Ok(lease);
        }
        // Wait for any pause or resume that is under way.
        drop(entry.change_lock.lock().await);
        if entry.read(SandboxRecord::resumes_on_request) {
            self.resume(entry, ResumeOptions::default()).await?;
        }
        entry.try_lease().ok_or_else(|| entry.not_running_error())
    }

    /// Resumes the sandbox with a new deadline. Returns false, and changes nothing, if it was running.
    pub async fn resume(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        options: ResumeOptions,
    ) -> Result<bool> {
        let timeout_ms = entry.key.profile.optional_timeout_ms(options.timeout)?;
        self.with_start_lock(entry, move |sandboxes, entry| async move {
            sandboxes.resume_locked(&entry, timeout_ms, options).await
        })
        .await
    }

    /// Like [`with_lock`](Self::with_lock), for a change that starts a VM.
    pub(super) async fn with_start_lock<
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    >(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        change: impl FnOnce(Arc<Self>, Arc<SandboxEntry>) -> F,
    ) -> Result<T> {
        let change = change(self.clone(), entry.clone());
        let sandboxes = self.clone();
        let entry = entry.clone();
        run_detached(async move {
            let _start_guard = sandboxes.launcher.begin_start().await?;
            // Without this timeout, concurrent resumes would each wait for admission, one by one.
            let _guard = timeout(sandboxes.admission.queue_timeout, entry.change_lock.lock())
                .await
                .map_err(|_| Code::Busy.because("the sandbox is still being paused or resumed"))?;
            sandboxes.detect_loss_locked(&entry).await?;
            change.await
        })
        .await
    }

    pub(super) async fn resume_locked(
        &self,
        entry: &SandboxEntry,
        timeout_ms: Option<u64>,
        options: ResumeOptions,
    ) -> Result<bool> {
        entry.check_not_removed()?;
        entry.key.check_valid()?;
        let mut record = entry.record();
        let uses_final_disk = record.state == SandboxState::Lost
            && !options.rolls_back
            && options.restore_scope == RestoreScope::Files
            && record.saves.has_final_disk;
        match record.state {
            SandboxState::Running if options.rolls_back => {
                return Err(Code::Conflict.because(
                    "the sandbox is running, and only a lost one can go back to its last save",
                ));
            }
            SandboxState::Running => return Ok(false),
            SandboxState::Lost if options.rolls_back && record.saves.has_save => record.roll_back(),
            SandboxState::Lost if !uses_final_disk => return Err(record.lost_error()),
            SandboxState::Lost | SandboxState::Paused => {}
        }
        let permit = self.admit_saved(&entry.key, &record).await?;
        let policy = entry.key.profile.policy(&record.egress)?;
        let sandbox = if uses_final_disk {
            self.boot_final_disk_locked(entry, &mut record, policy)
                .await?
        } else {
            self.start_last_save(entry, &mut record, policy, options.restore_scope)
                .await?
        };

        record.lifetime.timeout_ms = timeout_ms.unwrap_or(record.lifetime.timeout_ms);
        let left_ms = if record.resumes_at_start && timeout_ms.is_none() {
            // The time for which the server was down doesn't count.
            let left = record.deadline.duration_since(record.state_since);
            left.as_millis().try_into().unwrap_or(0)
        } else {
            record.lifetime.timeout_ms
        };
        record.enter(SandboxState::Running);
        record.reason = None;
        record.cpu = self.cpu();
        record.deadline = add_millis(record.state_since, left_ms);
        // The record is written first, or a server that is killed now would later take the stale
        // save for the current state.
        self.write_record_locked(entry, &record, WriteKind::Resume)
            .await?;
        entry.inner().record = record;
        entry.attach_vm(sandbox, permit);
        tracing::info!(sandbox = entry.id, key = entry.key.id(), "resumed");
        self.publish(entry, LifecycleChange::Resumed);
        if let Err(problem) = self.remove_final_disk_locked(entry).await {
            tracing::warn!(
                sandbox = entry.id,
                key = entry.key.id(),
                error = problem.detail,
                "cannot delete its old disk"
            );
        }
        Ok(true)
    }

    /// Admits the VM of a sandbox that has none.
    pub(super) async fn admit_saved(&self, key: &Key, record: &SandboxRecord) -> Result<VmPermit> {
        if !record.resumes_at_start {
            self.refresh_quotas(key).await?;
            self.measure_volumes_if_short(key, 1, record.size).await?;
        }
        self.admission
            .admit_one(key, record.size, self.start_kind(record))
            .await
    }

    fn start_kind(&self, record: &SandboxRecord) -> StartKind {
        if record.resumes_at_start {
            return StartKind::AfterRestart;
        }
        let bytes = |name: &str| self.admission.disk.save_bytes(&record.key, name);
        // The save and the final disk share most of their files.
        let saved_bytes = bytes(&record.id).max(bytes(&final_disk_name(&record.id)));
        StartKind::Resume { saved_bytes }
    }

    async fn start_last_save(
        &self,
        entry: &SandboxEntry,
        record: &mut SandboxRecord,
        policy: Arc<Policy>,
        requested: RestoreScope,
    ) -> Result<Sandbox<Async>> {
        let mut scope = requested.min(record.restore_scope);
        let mut started = self
            .start_saved(entry, entry.id.clone(), policy.clone(), scope)
            .await;
        // A pause always saves the memory too. If the disk doesn't boot, restoring that memory is
        // the only way to the files.
        if let Err(problem) = &started
            && problem.code != Code::Unavailable
            && scope < requested
        {
            tracing::warn!(
                sandbox = entry.id,
                key = entry.key.id(),
                reason = problem.detail,
                "its disk doesn't boot"
            );
            scope = requested;
            started = self
                .start_saved(entry, entry.id.clone(), policy, scope)
                .await;
        }
        record.set_rollback_point();
        if scope == RestoreScope::Files {
            record.forget_guest_objects();
        }
        started
    }

    /// The new guest is saved at once, so that no later rollback goes back to before these files.
    async fn boot_final_disk_locked(
        &self,
        entry: &SandboxEntry,
        record: &mut SandboxRecord,
        policy: Arc<Policy>,
    ) -> Result<Sandbox<Async>> {
        let sandbox = self
            .start_saved(
                entry,
                final_disk_name(&entry.id),
                policy,
                RestoreScope::Files,
            )
            .await?;
        sandbox.save(&self.saves.store, &entry.id).await?;
        self.refresh_saves_locked(entry).await?;
        record.saves = entry.read(|current| current.saves);
        record.forget_guest_objects();
        record.set_rollback_point();
        Ok(sandbox)
    }

    pub(super) async fn start_saved(
        &self,
        entry: &SandboxEntry,
        name: String,
        policy: Arc<Policy>,
        scope: RestoreScope,
    ) -> Result<Sandbox<Async>> {
        let mounts = entry.read(|record| record.mounts.clone());
        self.saves.fetch(entry.key.id(), &name).await?;
        self.mounts.locate_volumes(&entry.key, &mounts).await?;
        let opening = self.saves.blocking(move |saves| match scope {
            RestoreScope::Files => saves.store.recover(&name),
            RestoreScope::Everything => saves.store.resume(&name),
        });
        let builder = self.launcher.with_network(opening.await??, policy);
        let builder = self
            .mounts
            .attach(builder, &entry.key, &mounts, &entry.broken_mounts)?;
        self.check_still_held(entry)?;
        let sandbox = self
            .launcher
            .start(builder, entry.audit.sink(), scope)
            .await?;
        entry.inner().starting = Some(sandbox.kill_handle());
        self.check_still_held(entry)?;
        Ok(sandbox)
    }

    /// Resumes a sandbox that is paused only because its server has stopped.
    pub async fn resume_if_interrupted(self: &Arc<Self>, entry: &Arc<SandboxEntry>) -> Result<()> {
        if !entry.read(|record| record.resumes_at_start) {
            return Ok(());
        }
        let sandboxes = self.clone();
        let entry = entry.clone();
        run_detached(async move {
            let _start_guard = sandboxes.launcher.begin_start().await?;
            let _guard = entry.change_lock.lock().await;
            if !entry.read(|record| record.resumes_at_start) {
                return Ok(());
            }
            let Err(problem) = sandboxes
                .resume_locked(&entry, None, Default::default())
                .await
            else {
                return Ok(());
            };
            let may_pass = match problem.code {
                Code::Unavailable => true,
                Code::Busy => sandboxes.cluster.is_some(),
                _ => false,
            };
            if !may_pass && !sandboxes.launcher.is_closed() {
                // This leaves an ordinary paused sandbox.
                entry.inner().record.enter(SandboxState::Paused);
                entry.inner().is_dirty = true;
                _ = sandboxes.flush_record_locked(&entry).await;
            }
            Err(problem)
        })
        .await
    }

    /// In a cluster, the kind of CPU that this server has.
    pub(super) fn cpu(&self) -> Option<String> {
        Some(self.cluster.as_ref()?.cpu()?.into())
    }

    /// No guest may run unless this passes.
    fn check_still_held(&self, entry: &SandboxEntry) -> Result<()> {
        if let Some(cluster) = &self.cluster {
            cluster.check_lease()?;
        }
        entry.check_not_removed()
    }
}
