//! Continuing a paused sandbox, and bringing back a lost one.

use std::sync::Arc;
use std::time::Duration;

use spacelet_vmm::proxy::Policy;
use spacelet_vmm::{Async, Sandbox};
use tokio::task::spawn_blocking;

use super::record::{AtLastSave, after};
use super::saves::final_disk_name;
use super::{Entry, Kept, Record, State};
use crate::admission::Start;
use crate::{Code, Result, Server, detached, e2b, lock};

/// How to resume a sandbox.
#[derive(Clone, Copy, Default)]
pub struct Resumption {
    /// The default is the timeout that it had.
    pub timeout: Option<Duration>,
    /// With only its files, a lost one boots on the disk that its guest left.
    pub kept: Kept,
    /// Has a lost one go back to its last save instead.
    pub rolls_back: bool,
}

impl Server {
    /// Continues it, with a new timeout. Returns false, and changes nothing, if it was running.
    pub(crate) async fn resume(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        how: Resumption,
    ) -> Result<bool> {
        let asked = how
            .timeout
            .map(|_| entry.key.timeout_ms(how.timeout))
            .transpose()?;
        let (server, entry) = (self.clone(), entry.clone());
        detached(async move {
            let _starting = server.begin_start().await?;
            // Or each of many resumes would wait for room in turn.
            let turn = tokio::time::timeout(server.config.limits.queue_wait.0, entry.turn.lock());
            let busy = |_| Code::Busy.because("the sandbox is still being paused or resumed");
            let _turn = turn.await.map_err(busy)?;
            server.notice_end_in_turn(&entry).await?;
            server.resume_in_turn(&entry, asked, how).await
        })
        .await
    }

    async fn resume_in_turn(
        self: &Arc<Self>,
        entry: &Entry,
        timeout_ms: Option<u64>,
        how: Resumption,
    ) -> Result<bool> {
        entry.check_not_removed()?;
        entry.key.check_valid()?;
        let mut record = entry.record();
        let mut from_final_disk = false;
        match record.state {
            State::Running if how.rolls_back => {
                let detail = "the sandbox is running, and only a lost one can be rolled back";
                return Err(Code::Conflict.because(detail));
            }
            State::Running => return Ok(false),
            State::Paused => {}
            State::Lost if how.rolls_back && record.saves.has_save => record.roll_back(),
            State::Lost
                if !how.rolls_back && how.kept == Kept::Files && record.saves.has_final_disk =>
            {
                from_final_disk = true;
            }
            State::Lost => return Err(record.loss()),
        }
        let seat = (self
            .admission
            .admit_one(&entry.key, record.shape, self.start_of(&record)))
        .await?;
        let policy = entry.key.profile.policy(&record.egress)?;
        let sandbox = if from_final_disk {
            self.boot_final_disk(entry, &mut record, policy).await?
        } else {
            self.start_last_save(entry, &mut record, policy, how.kept)
                .await?
        };

        record.lifetime.timeout_ms = timeout_ms.unwrap_or(record.lifetime.timeout_ms);
        let left_ms = if record.resumes_at_start && timeout_ms.is_none() {
            // The time for which the server was down doesn't count.
            let left = record.deadline.duration_since(record.since);
            left.as_millis().try_into().unwrap_or(0)
        } else {
            record.lifetime.timeout_ms
        };
        record.enter(State::Running);
        record.reason = None;
        record.deadline = after(record.since, left_ms);
        // First, or a killed server would come back with the stale save as if it were current.
        self.entry_shelf.put(&entry.id, record.clone()).await?;
        lock(&entry.now).record = record;
        entry.install(sandbox, seat);
        tracing::info!(sandbox = entry.id, "resumed");
        if let Err(problem) = self.discard_final_disk(entry).await {
            tracing::warn!(
                sandbox = entry.id,
                error = problem.detail,
                "cannot delete its old disk"
            );
        }
        Ok(true)
    }

    fn start_of(&self, record: &Record) -> Start {
        if record.resumes_at_start {
            return Start::AfterStop;
        }
        let bytes = |name: &str| self.admission.disk.save_bytes(&record.key, name);
        // The two share most of their files.
        let saved_bytes = bytes(&record.id).max(bytes(&final_disk_name(&record.id)));
        Start::Resume { saved_bytes }
    }

    async fn start_last_save(
        &self,
        entry: &Entry,
        record: &mut Record,
        policy: Arc<Policy>,
        asked: Kept,
    ) -> Result<Sandbox<Async>> {
        let mut kept = asked.min(record.kept);
        let mut started = self
            .start_saved(entry, &entry.id, policy.clone(), kept)
            .await;
        // Its memory was saved all the same, and is then the only way to its files.
        if let Err(problem) = &started
            && kept < asked
        {
            tracing::warn!(
                sandbox = entry.id,
                reason = problem.detail,
                "its disk doesn't boot"
            );
            kept = asked;
            started = self.start_saved(entry, &entry.id, policy, kept).await;
        }
        record.note_last_save();
        if kept == Kept::Files {
            e2b::note_boot(&mut record.adapter);
        }
        started
    }

    /// The new guest is saved at once, so that no later loss goes back to before these files.
    async fn boot_final_disk(
        self: &Arc<Self>,
        entry: &Entry,
        record: &mut Record,
        policy: Arc<Policy>,
    ) -> Result<Sandbox<Async>> {
        let name = final_disk_name(&entry.id);
        let sandbox = self.start_saved(entry, &name, policy, Kept::Files).await?;
        sandbox.save(&self.store, &entry.id).await?;
        self.refresh_saves(entry).await?;
        record.saves = entry.read(|current| current.saves);
        e2b::note_boot(&mut record.adapter);
        record.note_last_save();
        Ok(sandbox)
    }

    async fn start_saved(
        &self,
        entry: &Entry,
        name: &str,
        policy: Arc<Policy>,
        kept: Kept,
    ) -> Result<Sandbox<Async>> {
        let store = self.store.clone();
        let name = name.to_owned();
        let open = move || match kept {
            Kept::Files => store.recover(&name),
            Kept::Everything => store.resume(&name),
        };
        let builder = self.wire(spawn_blocking(open).await??, policy);
        self.start(builder, &entry.audit, kept).await
    }
}

impl Record {
    fn note_last_save(&mut self) {
        self.at_last_save = Some(AtLastSave {
            kept: self.kept,
            adapter: self.adapter.clone(),
        });
    }

    /// Its settings stay as they are now.
    fn roll_back(&mut self) {
        if let Some(saved) = self.at_last_save.take() {
            self.kept = saved.kept;
            self.adapter = saved.adapter;
        }
    }
}
