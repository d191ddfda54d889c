//! What happens to sandboxes without a request: at startup, as time passes, and at shutdown.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::changes::PauseReason;
use super::entry::SandboxEntry;
use super::registry::Sandboxes;
use crate::core::records::{OnTimeout, RestoreScope, SandboxRecord, SandboxState};
use crate::sync::lock;
use crate::{Code, Problem, Result};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const FREE_SPACE_INTERVAL: Duration = Duration::from_secs(5);
/// The wait before a failed pause, such as one on a full disk, is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(30);
/// The same, while a cluster's stores are out of reach.
const OUTAGE_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_CONCURRENT_SAVES: usize = 8;
/// A slower save no longer counts toward that limit, so that no guest can hold up the others.
const SLOW_SAVE: Duration = Duration::from_secs(10);

impl Sandboxes {
    /// Resumes the sandboxes that the last shutdown paused.
    pub async fn resume_after_restart(self: &Arc<Self>) {
        let resume = async |entry: Arc<SandboxEntry>| {
            if let Err(problem) = self.resume_if_interrupted(&entry).await
                && !self.launcher.is_closed()
            {
                log_failure(&entry, "resume", &problem);
            }
        };
        join_all(self.all().into_iter().map(resume)).await;
    }

    /// The maintenance runs until the returned tasks are dropped.
    pub fn start_maintenance(self: &Arc<Self>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().track_free_space());
        tasks.spawn(self.clone().check_periodically());
        tasks
    }

    /// Keeps the default disk limit in step with the free space, which other programs change too.
    async fn track_free_space(self: Arc<Self>) {
        loop {
            sleep(FREE_SPACE_INTERVAL).await;
            let mut written_bytes = 0;
            for vm in self.all().iter().filter_map(|entry| entry.vm()) {
                written_bytes += vm.usage().await.map_or(0, |usage| usage.unshared_disk);
            }
            _ = self
                .saves
                .blocking(move |saves| saves.measure_free_space(written_bytes))
                .await;
        }
    }

    /// Enforces timeouts and retention, pauses idle sandboxes, and detects guests that have ended.
    async fn check_periodically(self: Arc<Self>) {
        loop {
            sleep(CHECK_INTERVAL).await;
            if !self.has_lease() {
                continue;
            }
            for entry in self.all() {
                let is_idle = entry.inner().is_idle();
                let is_unwanted = entry.inner().is_unwanted;
                let needs_work = is_idle
                    || is_unwanted
                    || self.has_moved_here(&entry)
                    || !lock(&entry.broken_mounts).is_empty()
                    || entry.read(SandboxRecord::is_expired)
                    || entry.is_dirty()
                    || entry.guest_has_ended()
                    || runs_for_revoked_key(&entry);
                if needs_work && !entry.is_in_maintenance.swap(true, SeqCst) {
                    tokio::spawn(self.clone().maintain(entry));
                }
            }
        }
    }

    async fn maintain(self: Arc<Self>, entry: Arc<SandboxEntry>) {
        let mut outcome = ("pause or remove", self.pause_or_remove_if_due(&entry).await);
        if outcome.1.is_ok() && self.has_moved_here(&entry) {
            outcome = ("resume", self.resume_if_interrupted(&entry).await);
        }
        if outcome.1.is_ok() {
            outcome = ("remount", self.repair_mounts(&entry).await);
        }
        if let (verb, Err(problem)) = outcome {
            log_failure(&entry, verb, &problem);
            let is_outage = problem.code == Code::Unavailable;
            sleep(if is_outage {
                OUTAGE_RETRY_DELAY
            } else {
                RETRY_DELAY
            })
            .await;
        }
        entry.is_in_maintenance.store(false, SeqCst);
    }

    /// Connects the guest again to the volumes whose server has stopped.
    async fn repair_mounts(&self, entry: &SandboxEntry) -> Result<()> {
        let _guard = entry.change_lock.lock().await;
        let broken = std::mem::take(&mut *lock(&entry.broken_mounts));
        let Some(vm) = entry.vm() else {
            return Ok(());
        };
        for record in broken {
            let mount = self
                .mounts
                .open(&entry.key, &record, &entry.broken_mounts)?;
            let handle = vm.kill_handle();
            spawn_blocking(move || handle.remount(&mount)).await??;
        }
        Ok(())
    }

    fn has_lease(&self) -> bool {
        self.cluster
            .as_ref()
            .is_none_or(|cluster| cluster.check_lease().is_ok())
    }

    /// Whether another server has paused the sandbox as it stopped.
    fn has_moved_here(&self, entry: &SandboxEntry) -> bool {
        self.cluster.is_some()
            && !self.launcher.is_closed()
            && entry.read(|record| record.resumes_at_start)
    }

    async fn pause_or_remove_if_due(&self, entry: &SandboxEntry) -> Result<()> {
        let _guard = entry.change_lock.lock().await;
        if entry.is_released() || !self.has_lease() {
            return Ok(());
        }
        if entry.inner().is_unwanted {
            return self.remove_locked(entry).await;
        }
        self.detect_loss_locked(entry).await?;
        let flushed = self.flush_record_locked(entry).await;
        if self.launcher.is_closed() {
            return Ok(());
        }
        let reason = if runs_for_revoked_key(entry) {
            PauseReason::Requested(RestoreScope::Everything)
        } else if entry.read(SandboxRecord::is_expired) {
            let lifetime = entry.read(|record| record.lifetime);
            if entry.state() != SandboxState::Running || lifetime.on_timeout == OnTimeout::Remove {
                return self.remove_locked(entry).await;
            }
            PauseReason::Requested(lifetime.restore_scope_after_timeout)
        } else if entry.inner().is_idle() {
            PauseReason::Idle
        } else {
            return flushed;
        };
        self.pause_locked(entry, reason).await.map(drop)
    }

    /// Refuses new starts, and pauses every running sandbox. Returns how many pauses failed.
    pub async fn shut_down(self: &Arc<Self>) -> usize {
        let starts_finished = self.launcher.close();
        self.admission.close();
        drop(starts_finished.await);
        let saves = stream::iter(self.all()).map(|entry| {
            let mut task = tokio::spawn(self.clone().pause_for_shutdown(entry.clone()));
            async move { (entry, timeout(SLOW_SAVE, &mut task).await, task) }
        });
        let saves: Vec<_> = saves.buffer_unordered(MAX_CONCURRENT_SAVES).collect().await;
        let mut unsaved = Vec::new();
        for (entry, timely_outcome, task) in saves {
            let outcome = match timely_outcome {
                Ok(outcome) => outcome,
                Err(_) => task.await,
            };
            if !outcome.unwrap_or(false) {
                unsaved.push(entry);
            }
        }
        // The successful pauses may have freed the disk space that these lacked.
        let mut failures = 0;
        for entry in unsaved {
            let is_gone = entry.state() == SandboxState::Lost || entry.is_released();
            if is_gone || !self.clone().pause_for_shutdown(entry).await {
                failures += 1;
            }
        }
        failures
    }

    /// Returns whether the sandbox is now stored. In a cluster, this waits out an outage of the stores.
    async fn pause_for_shutdown(self: Arc<Self>, entry: Arc<SandboxEntry>) -> bool {
        loop {
            let Err(problem) = self.pause_and_release(&entry).await else {
                return true;
            };
            log_failure(&entry, "pause", &problem);
            if problem.code != Code::Unavailable || entry.is_released() {
                return false;
            }
            sleep(OUTAGE_RETRY_DELAY).await;
        }
    }

    async fn pause_and_release(&self, entry: &SandboxEntry) -> Result<()> {
        let _guard = entry.change_lock.lock().await;
        if entry.inner().is_unwanted {
            return self.remove_locked(entry).await;
        }
        if entry.vm().is_some() {
            if let Some(cluster) = &self.cluster {
                cluster.check_lease()?;
            }
            self.pause_locked(entry, PauseReason::ServerShutdown)
                .await?;
        }
        self.flush_record_locked(entry).await?;
        if let Some(cluster) = &self.cluster {
            // If this fails, the end of the server's lease releases the sandbox.
            _ = self.release_locked(cluster, entry).await;
        }
        Ok(())
    }
}

fn runs_for_revoked_key(entry: &SandboxEntry) -> bool {
    entry.key.is_revoked() && entry.vm().is_some()
}

fn log_failure(entry: &SandboxEntry, verb: &str, problem: &Problem) {
    tracing::error!(
        sandbox = entry.id,
        key = entry.key.id(),
        error = problem.detail,
        "cannot {verb} it"
    );
}
