//! What the server does by itself: at its start, as time passes, and at its stop.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::changes::Occasion;
use super::saves::FINAL_DISK_SUFFIX;
use super::{Entry, Kept, OnTimeout, Record, Resumption, Snapshot, State};
use crate::{Problem, Result, Server, lock};

const TICK: Duration = Duration::from_millis(250);
/// Before a pause that failed, such as for want of disk, is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(30);
const SAVES_AT_ONCE: usize = 8;
/// A save that takes longer no longer counts among those, so that no guest can hold up the others.
const SAVE_SLOT: Duration = Duration::from_secs(10);

impl Server {
    pub(crate) fn read_records(&self) -> Result<()> {
        for mut record in self.entry_shelf.load::<Record>()? {
            let Some(key) = self.keys.find(&record.key) else {
                tracing::warn!(
                    sandbox = record.id,
                    "its key is missing, so it is left on disk"
                );
                continue;
            };
            record.saves = self.read_saves(key.id(), &record.id);
            if record.state == State::Running {
                record.enter(State::Lost);
                record.reason = Some("the server was killed while it ran".into());
                tracing::warn!(sandbox = record.id, reason = record.reason, "lost");
                self.entry_shelf.put_now(&record.id, &record)?;
            }
            lock(&self.entries).insert(record.id.clone(), Entry::new(key, record, Arc::default()));
        }
        for snapshot in self.snapshot_shelf.load::<Snapshot>()? {
            self.count_save(
                &snapshot.key,
                &snapshot.id,
                self.store.inspect(&snapshot.id),
            );
            lock(&self.snapshots).insert(snapshot.id.clone(), Arc::new(snapshot));
        }
        for name in self.store.names()? {
            let id = name.strip_suffix(FINAL_DISK_SUFFIX).unwrap_or(&name);
            if self.lookup(id).is_none() && !lock(&self.snapshots).contains_key(&name) {
                tracing::warn!(
                    name,
                    "no record names this folder in saved/, so it may be deleted"
                );
            }
        }
        Ok(())
    }

    /// Opens the templates that should be ready, and resumes what the last stop paused.
    pub(crate) async fn warm_up(self: &Arc<Self>) -> Result<()> {
        for offer in self.templates.configured() {
            if offer.opens_at_start() {
                offer.open().await?;
            }
        }
        let resume = async |entry: Arc<Entry>| {
            if entry.read(|record| record.resumes_at_start)
                && let Err(problem) = self.resume(&entry, Resumption::default()).await
                && !self.is_stopping.load(SeqCst)
            {
                complain(&entry, "resume", &problem);
                // It is then paused like any other.
                _ = self
                    .amend(&entry, |record| record.enter(record.state))
                    .await;
            }
        };
        join_all(self.entries().into_iter().map(resume)).await;
        self.is_ready.store(true, SeqCst);
        Ok(())
    }

    /// Ends timeouts, pauses idle sandboxes, and notices guests that have ended.
    pub(crate) async fn keep_time(self: Arc<Self>) {
        tokio::spawn(self.clone().follow_free_space());
        loop {
            sleep(TICK).await;
            for entry in self.entries() {
                let is_due = entry.is_expired()
                    || entry.is_idle()
                    || entry.is_unstored()
                    || entry.has_ended()
                    || entry.runs_for_revoked_key();
                if is_due && entry.begin_upkeep() {
                    tokio::spawn(self.clone().tend(entry));
                }
            }
        }
    }

    async fn tend(self: Arc<Self>, entry: Arc<Entry>) {
        if let Err(problem) = self.settle(&entry).await {
            complain(&entry, "pause or remove", &problem);
            sleep(RETRY_DELAY).await;
        }
        entry.is_tended.store(false, SeqCst);
    }

    async fn settle(self: &Arc<Self>, entry: &Entry) -> Result<()> {
        let _turn = entry.turn.lock().await;
        self.notice_end_in_turn(entry).await?;
        let stored = self.store_record(entry).await;
        let pauses = entry
            .read(|it| it.state == State::Running && it.lifetime.on_timeout == OnTimeout::Pause);
        match entry.is_expired() {
            _ if self.is_stopping.load(SeqCst) => Ok(()),
            _ if entry.runs_for_revoked_key() => {
                let occasion = Occasion::Order(Kept::Everything);
                self.pause_in_turn(entry, occasion).await.map(drop)
            }
            true if !pauses => self.remove_in_turn(entry).await,
            true => {
                let occasion = Occasion::Order(entry.read(|it| it.lifetime.kept_on_timeout));
                self.pause_in_turn(entry, occasion).await.map(drop)
            }
            false if entry.is_idle() => self
                .pause_in_turn(entry, Occasion::Idleness)
                .await
                .map(drop),
            _ => stored,
        }
    }

    /// Starts nothing more, and pauses every running sandbox. Returns how many could not be.
    pub(crate) async fn suspend(self: &Arc<Self>) -> usize {
        self.is_stopping.store(true, SeqCst);
        self.admission.close();
        drop(self.starts.write().await);
        let begin = |entry: Arc<Entry>| {
            let mut save = tokio::spawn(self.clone().suspend_one(entry.clone()));
            async move { (entry, timeout(SAVE_SLOT, &mut save).await.map_err(|_| save)) }
        };
        let saves = stream::iter(self.entries()).map(begin);
        let saves: Vec<_> = saves.buffer_unordered(SAVES_AT_ONCE).collect().await;
        let mut unsaved = Vec::new();
        for (entry, save) in saves {
            let ended = match save {
                Ok(ended) => ended,
                Err(slow) => slow.await,
            };
            if !ended.unwrap_or(false) {
                unsaved.push(entry);
            }
        }
        // The others' pauses may have freed the room that these lacked.
        let mut failures = 0;
        for entry in unsaved {
            let is_saved = entry.state() != State::Lost && self.clone().suspend_one(entry).await;
            failures += usize::from(!is_saved);
        }
        failures
    }

    async fn suspend_one(self: Arc<Self>, entry: Arc<Entry>) -> bool {
        let _turn = entry.turn.lock().await;
        let saved = match entry.machine() {
            Some(_) => self.pause_in_turn(&entry, Occasion::Stop).await.map(drop),
            None => self.store_record(&entry).await,
        };
        saved
            .inspect_err(|problem| complain(&entry, "pause", problem))
            .is_ok()
    }
}

impl Entry {
    fn is_expired(&self) -> bool {
        (self.read(Record::expires_at)).is_some_and(|time| time <= Timestamp::now())
    }

    fn is_idle(&self) -> bool {
        let now = lock(&self.now);
        now.machine.is_some() && now.is_idle()
    }

    fn runs_for_revoked_key(&self) -> bool {
        self.key.is_revoked() && self.machine().is_some()
    }

    fn begin_upkeep(&self) -> bool {
        !self.is_tended.swap(true, SeqCst)
    }
}

fn complain(entry: &Entry, verb: &str, problem: &Problem) {
    tracing::error!(
        sandbox = entry.id,
        error = problem.detail,
        "cannot {verb} it"
    );
}
