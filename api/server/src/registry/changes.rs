//! Pausing, removing, and changing a sandbox's settings.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::spawn_blocking;

use super::record::after;
use super::{Entry, Kept, Record, State};
use crate::{Egress, Result, Server, detached, lock};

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
    pub(crate) async fn pause(self: &Arc<Self>, entry: &Arc<Entry>, kept: Kept) -> Result<bool> {
        let (server, entry) = (self.clone(), entry.clone());
        detached(async move {
            let _turn = entry.turn.lock().await;
            server.pause_in_turn(&entry, Occasion::Order(kept)).await
        })
        .await
    }

    /// Ends it, and deletes all that is kept of it. Its snapshots stay.
    pub(crate) async fn remove(self: &Arc<Self>, entry: &Arc<Entry>) -> Result<()> {
        let (server, entry) = (self.clone(), entry.clone());
        detached(async move {
            lock(&entry.now).is_being_removed = true;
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
    pub(crate) async fn set_timeout(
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

    /// Sets how long it is kept once paused or lost. `None` is as long as its key may.
    pub(crate) async fn set_retention(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        retention: Option<Duration>,
    ) -> Result<()> {
        let millis = entry.key.retention_ms(retention)?;
        (self.amend(entry, move |record| record.lifetime.retention_ms = millis)).await
    }

    /// Replaces its policy, and resets the connections that the new one denies.
    pub(crate) async fn set_egress(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        egress: Egress,
    ) -> Result<()> {
        entry.key.profile.grant(&egress)?;
        self.amend(entry, |record| record.egress = egress).await
    }

    /// Changes what an adapter keeps in its record.
    pub(crate) async fn annotate(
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
            entry.check_not_removed()?;
            let old = entry.record();
            if !old.can_resume() {
                return Err(old.loss());
            }
            let mut record = old.clone();
            change(&mut record);
            let Some(machine) = entry.machine() else {
                server.entry_shelf.put(&entry.id, record.clone()).await?;
                lock(&entry.now).record = record;
                return Ok(());
            };
            if record.egress != old.egress {
                machine.set_policy(entry.key.profile.policy(&record.egress)?);
            }
            // A rollback after a kill of the server takes its settings from the stored record.
            let has_new_settings = record.egress != old.egress
                || record.tokens != old.tokens
                || record.lifetime != old.lifetime;
            lock(&entry.now).record = record;
            if has_new_settings {
                lock(&entry.now).is_unstored = true;
                server.store_record(&entry).await?;
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn pause_in_turn(
        self: &Arc<Self>,
        entry: &Entry,
        occasion: Occasion,
    ) -> Result<bool> {
        self.notice_end_in_turn(entry).await?;
        entry.check_not_removed()?;
        if entry.state() == State::Lost {
            return Err(entry.absence());
        }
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
            entry.count_layers();
            self.notice_end_in_turn(entry).await?;
            return Err(error.into());
        }
        self.refresh_saves(entry).await?;
        let mut record = entry.record();
        record.enter(State::Paused);
        record.at_last_save = None;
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
        self.discard_final_disk(entry).await?;
        self.discard_saved(entry.key.id(), &entry.id).await
    }
}

impl Entry {
    pub(super) fn is_unstored(&self) -> bool {
        let now = lock(&self.now);
        now.is_unstored && !now.is_removed
    }

    pub(super) fn check_not_removed(&self) -> Result<()> {
        if lock(&self.now).is_removed {
            return Err(super::unknown(&self.id));
        }
        Ok(())
    }

    /// Ends its VM, whatever requests still hold it.
    pub(super) async fn end(&self) -> Result<()> {
        let running = lock(&self.now).machine.take();
        if let Some((machine, _seat)) = running {
            spawn_blocking(move || machine.kill()).await?;
        }
        Ok(())
    }
}
