//! Sandboxes whose guest has ended, and what is kept of them.

use std::sync::Arc;

use futures_util::future::join_all;
use spacelet_vmm::Error;

use super::saves::final_disk_name;
use super::{Entry, Record, State};
use crate::templates::Shape;
use crate::{Code, Key, Problem, Result, Server, detached, lock};

impl Server {
    /// As [`find`](Self::find), but one whose guest has just ended is already lost.
    pub(crate) async fn find_current(self: &Arc<Self>, key: &Key, id: &str) -> Result<Arc<Entry>> {
        let entry = self.find(key, id)?;
        self.notice_end(&entry).await;
        Ok(entry)
    }

    /// As [`list`](Self::list), but those whose guests have just ended are already lost.
    pub(crate) async fn list_current(self: &Arc<Self>, key: &Key) -> Vec<Arc<Entry>> {
        let entries = self.list(key);
        join_all(entries.iter().map(|entry| self.notice_end(entry))).await;
        entries
    }

    /// If its guest has ended, it is lost or removed by the time this returns.
    pub(crate) async fn notice_end(self: &Arc<Self>, entry: &Arc<Entry>) {
        if !entry.has_ended() {
            return;
        }
        let server = self.clone();
        let entry = entry.clone();
        // The upkeep tries again to store the record, and reports if it can't.
        _ = detached(async move {
            let _turn = entry.turn.lock().await;
            server.notice_end_in_turn(&entry).await
        })
        .await;
    }

    /// Its VM stays in the entry until the record has changed, so that others wait for the turn.
    pub(super) async fn notice_end_in_turn(self: &Arc<Self>, entry: &Entry) -> Result<()> {
        let Some(machine) = entry.machine().filter(|machine| machine.has_ended()) else {
            return Ok(());
        };
        if lock(&entry.now).is_being_removed {
            return Ok(());
        }
        let reason = match machine.usage().await {
            Err(Error::Stopped { reason, .. }) => reason.to_string(),
            _ => "its guest ended".into(),
        };
        tracing::warn!(sandbox = entry.id, reason, "lost");
        let keep_disk = async {
            // One from an earlier loss must not pass for this one.
            self.discard_final_disk(entry).await?;
            machine
                .save_disk(&self.store, &final_disk_name(&entry.id))
                .await?;
            self.refresh_saves(entry).await
        };
        if let Err(problem) = keep_disk.await {
            tracing::warn!(
                sandbox = entry.id,
                error = problem.detail,
                "its disk is not kept"
            );
        }
        {
            let mut now = lock(&entry.now);
            now.record.enter(State::Lost);
            now.record.reason = Some(reason);
            now.is_unstored = true;
        }
        entry.end().await?;
        self.store_record(entry).await
    }

    /// Removes a key's [disposable](Record::is_disposable) sandboxes, the oldest first, until there
    /// is room. It removes none if that would make none.
    ///
    /// `has_room_without` says whether there would be room without the sandboxes that it is given.
    pub(super) async fn make_room(
        self: &Arc<Self>,
        key: &Key,
        has_room_without: impl Fn(&[Arc<Entry>]) -> bool,
    ) -> Result<()> {
        if has_room_without(&[]) {
            return Ok(());
        }
        let mut disposable = self.list_current(key).await;
        disposable.retain(|entry| entry.read(Record::is_disposable));
        if !has_room_without(&disposable) {
            return Ok(());
        }
        for entry in disposable {
            if has_room_without(&[]) {
                break;
            }
            let server = self.clone();
            detached(async move {
                let _turn = entry.turn.lock().await;
                // It may have been recovered meanwhile.
                if entry.read(Record::is_disposable) {
                    server.remove_in_turn(&entry).await?;
                }
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Makes room for `count` VMs where saves are in their way. For other VMs they can wait.
    pub(super) async fn make_room_on_disk(
        self: &Arc<Self>,
        key: &Key,
        count: u32,
        shape: Shape,
    ) -> Result<()> {
        let admission = &self.admission;
        let bytes =
            |entry: &Arc<Entry>| (admission.disk).save_bytes(key.id(), &final_disk_name(&entry.id));
        self.make_room(key, |removed| {
            admission.could_have_disk(key, count, shape, removed.iter().map(bytes).sum())
        })
        .await
    }
}

impl Record {
    /// Says why it is lost, and how to get it back.
    pub fn loss(&self) -> Problem {
        let reason = self.reason.as_deref().unwrap_or_default();
        let mut detail = format!("the sandbox {} is lost: {reason}", self.id);
        let mut ways = Vec::new();
        if self.saves.has_final_disk {
            ways.push("\"recover\": true to boot on its disk".into());
        }
        if let Some(time) = self.saves.saved_at {
            ways.push(format!(
                "\"rollback\": true to go back to its save of {time:.0}"
            ));
        }
        if !ways.is_empty() {
            let ways = ways.join(", or with ");
            detail += &format!("; POST /v1/sandboxes/{}/resume with {ways}", self.id);
        }
        Code::Lost.because(detail)
    }
}
