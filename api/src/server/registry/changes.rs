//! Pausing, resuming, removing, and changing a sandbox's settings.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use spacelet_vmm::proxy::Policy;
use spacelet_vmm::{Async, Error, Sandbox};
use tokio::task::spawn_blocking;

use super::record::after;
use super::{Entry, Kept, Record, State};
use crate::server::{Code, Egress, Result, Server, detached, e2b, lock};

/// Why a sandbox is paused.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// A request or its timeout, with what the resume is to keep.
    Order(Kept),
    /// It is left running unless it is still idle.
    Idleness,
    Stop,
}

impl Server {
    /// Saves it to disk and ends its VM. Returns false if it was paused already.
    pub async fn pause(self: &Arc<Self>, entry: &Arc<Entry>, kept: Kept) -> Result<bool> {
        let (server, entry) = (self.clone(), entry.clone());
        detached(async move {
            let _turn = entry.turn.lock().await;
            server.pause_in_turn(&entry, Occasion::Order(kept)).await
        })
        .await
    }

    /// Continues it, with a new timeout. Returns false, and changes nothing, if it was running.
    pub async fn resume(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        timeout: Option<Duration>,
        kept: Kept,
    ) -> Result<bool> {
        let asked = timeout.map(|_| entry.key.timeout_ms(timeout)).transpose()?;
        let (server, entry) = (self.clone(), entry.clone());
        detached(async move {
            let _starting = server.begin_start().await?;
            // Or each of many resumes would wait for room in turn.
            let turn = tokio::time::timeout(server.config.limits.queue_wait.0, entry.turn.lock());
            let busy = |_| Code::Busy.because("the sandbox is still being paused or resumed");
            let _turn = turn.await.map_err(busy)?;
            server.resume_in_turn(&entry, asked, kept).await
        })
        .await
    }

    /// Ends it, and deletes all that is kept of it. Its snapshots stay.
    pub async fn remove(self: &Arc<Self>, entry: &Arc<Entry>) -> Result<()> {
        let (server, entry) = (self.clone(), entry.clone());
        detached(async move {
            // A guest can drag out its pause, and so the wait for the turn.
            let pausing = entry
                .machine()
                .is_none()
                .then(|| lock(&entry.now).kill.take());
            if let Some(vm) = pausing.flatten() {
                spawn_blocking(move || vm.kill()).await?;
            }
            let _turn = entry.turn.lock().await;
            server.remove_in_turn(&entry).await
        })
        .await
    }

    /// Has its timeout end this long from now, or from its next resume.
    pub async fn set_timeout(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        timeout: Duration,
    ) -> Result<()> {
        let millis = entry.key.timeout_ms(Some(timeout))?;
        self.amend(entry, move |record| {
            record.lifetime.timeout_ms = millis;
            let start = if record.resumes_at_start {
                record.since
            } else {
                Timestamp::now()
            };
            record.deadline = after(start, millis);
        })
        .await
    }

    /// Sets how long it is kept once paused. `None` is as long as its key may.
    pub async fn set_retention(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        retention: Option<Duration>,
    ) -> Result<()> {
        let millis = entry.key.retention_ms(retention)?;
        (self.amend(entry, move |record| record.lifetime.retention_ms = millis)).await
    }

    /// Replaces its policy, and resets the connections that the new one denies.
    pub async fn set_egress(self: &Arc<Self>, entry: &Arc<Entry>, egress: Egress) -> Result<()> {
        entry.key.profile.grant(&egress)?;
        self.amend(entry, |record| record.egress = egress).await
    }

    /// Changes what an adapter keeps in its record.
    pub async fn annotate(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        change: impl FnOnce(&mut serde_json::Value) + Send + 'static,
    ) -> Result<()> {
        (self.amend(entry, |record| change(&mut record.adapter))).await
    }

    pub(super) async fn amend(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        change: impl FnOnce(&mut Record) + Send + 'static,
    ) -> Result<()> {
        let (server, entry) = (self.clone(), entry.clone());
        detached(async move {
            let _turn = entry.turn.lock().await;
            entry.check_present()?;
            let mut record = entry.record();
            change(&mut record);
            match entry.machine() {
                // Only the record of a paused one is ever used again.
                None => server.entry_shelf.put(&entry.id, record.clone()).await?,
                Some(machine) if entry.read(|old| old.egress != record.egress) => {
                    machine.set_policy(entry.key.profile.policy(&record.egress)?);
                }
                Some(_) => {}
            }
            lock(&entry.now).record = record;
            Ok(())
        })
        .await
    }

    pub(super) async fn pause_in_turn(&self, entry: &Entry, occasion: Occasion) -> Result<bool> {
        entry.check_present()?;
        // Taken, so that new requests wait for the outcome.
        let taken = {
            let mut now = lock(&entry.now);
            let is_due = occasion != Occasion::Idleness || now.is_idle();
            now.machine.take_if(|_| is_due)
        };
        let Some((machine, seat)) = taken else {
            if let Occasion::Order(_) = occasion {
                let mut now = lock(&entry.now);
                now.is_unstored |= std::mem::take(&mut now.record.resumes_at_start);
            }
            return self.store_record(entry).await.map(|()| false);
        };
        if let Err(error) = machine.pause(&self.store, &entry.id).await {
            lock(&entry.now).machine = Some((machine, seat));
            if let Error::Stopped { reason, .. } = &error {
                self.lose_in_turn(entry, reason.to_string()).await?;
            }
            return Err(error.into());
        }
        let mut record = entry.record();
        record.enter(State::Paused);
        record.resumes_at_start = occasion == Occasion::Stop;
        if let Occasion::Order(kept) = occasion {
            record.kept = kept;
        }
        {
            let mut now = lock(&entry.now);
            (now.record, now.is_unstored) = (record, true);
        }
        self.store_record(entry).await?;
        tracing::info!(sandbox = entry.id, "paused");
        Ok(true)
    }

    /// Until it succeeds, a restart would take a paused sandbox for a lost one.
    pub(super) async fn store_record(&self, entry: &Entry) -> Result<()> {
        if entry.is_unstored() {
            self.entry_shelf.put(&entry.id, entry.record()).await?;
            lock(&entry.now).is_unstored = false;
        }
        Ok(())
    }

    async fn resume_in_turn(
        &self,
        entry: &Entry,
        timeout_ms: Option<u64>,
        kept: Kept,
    ) -> Result<bool> {
        entry.check_present()?;
        let mut record = entry.record();
        if record.state == State::Running {
            return Ok(false);
        }
        let seat = (self.admission.admit_one(&entry.key, record.shape.memory)).await?;
        let policy = entry.key.profile.policy(&record.egress)?;
        let revive = |kept| self.revive(entry, policy.clone(), kept);
        let (sandbox, kept) = match revive(kept.min(record.kept)).await {
            // Its memory was saved all the same, and is then the only way to its files.
            Err(problem) if record.kept < kept => {
                tracing::warn!(
                    sandbox = entry.id,
                    reason = problem.detail,
                    "its disk doesn't boot"
                );
                revive(kept).await?
            }
            revived => revived?,
        };
        if kept == Kept::Files {
            e2b::note_boot(&mut record.adapter);
        }

        record.lifetime.timeout_ms = timeout_ms.unwrap_or(record.lifetime.timeout_ms);
        let left = match record.resumes_at_start && timeout_ms.is_none() {
            // The time for which the server was down doesn't count.
            true => (record
                .deadline
                .duration_since(record.since)
                .as_millis()
                .try_into())
            .unwrap_or(0),
            false => record.lifetime.timeout_ms,
        };
        record.enter(State::Running);
        record.deadline = after(record.since, left);
        // First, or a killed server would come back with the stale save as if it were current.
        self.entry_shelf.put(&entry.id, record.clone()).await?;
        lock(&entry.now).record = record;
        entry.install(sandbox, seat);
        tracing::info!(sandbox = entry.id, "resumed");
        Ok(true)
    }

    async fn revive(
        &self,
        entry: &Entry,
        policy: Arc<Policy>,
        kept: Kept,
    ) -> Result<(Sandbox<Async>, Kept)> {
        let (store, id) = (self.store.clone(), entry.id.clone());
        let open = move || match kept {
            Kept::Files => store.recover(&id),
            Kept::Everything => store.resume(&id),
        };
        let builder = self.wire(spawn_blocking(open).await??, policy);
        Ok((self.start(builder, &entry.audit, kept).await?, kept))
    }

    pub(super) async fn remove_in_turn(&self, entry: &Entry) -> Result<()> {
        if lock(&entry.now).is_removed {
            return Ok(());
        }
        // Even a disk that fails must not keep a VM running.
        let forgotten = self.entry_shelf.remove(&entry.id).await;
        lock(&entry.now).is_removed = true;
        lock(&self.entries).remove(&entry.id);
        entry.end().await?;
        forgotten?;
        tracing::info!(sandbox = entry.id, "removed");
        self.discard_saved(&entry.id).await
    }

    pub(super) async fn lose_in_turn(&self, entry: &Entry, reason: String) -> Result<()> {
        tracing::warn!(sandbox = entry.id, reason, "lost");
        let mut record = entry.record();
        record.enter(State::Lost);
        record.reason = Some(reason);
        lock(&entry.now).record = record.clone();
        entry.end().await?;
        self.entry_shelf.put(&entry.id, record).await
    }

    pub(super) async fn discard_saved(&self, name: &str) -> Result<()> {
        let (store, name) = (self.store.clone(), name.to_owned());
        match spawn_blocking(move || store.remove(&name)).await? {
            Ok(()) | Err(Error::NotSaved { .. }) => Ok(()),
            Err(error) => Err(Code::Internal.because(error)),
        }
    }
}

impl Entry {
    pub(super) fn is_unstored(&self) -> bool {
        let now = lock(&self.now);
        now.is_unstored && !now.is_removed
    }

    fn check_present(&self) -> Result<()> {
        let is_removed = lock(&self.now).is_removed;
        match is_removed || self.state() == State::Lost {
            true => Err(self.absence()),
            false => Ok(()),
        }
    }

    /// Ends its VM, whatever requests still hold it.
    async fn end(&self) -> Result<()> {
        let running = lock(&self.now).machine.take();
        if let Some((machine, _seat)) = running {
            spawn_blocking(move || machine.kill()).await?;
        }
        Ok(())
    }
}
