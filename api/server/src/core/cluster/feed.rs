//! Keeps this server's copy of the shared records up to date.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use spacelet_cluster::{Database, FolderChanges, Record};
use tokio::sync::Mutex;

use crate::Result;

/// Other records name a key, which may have changed after them.
const FIRST_KIND: &str = "keys";

/// Gets a record's kind, its id, and its body unless it was deleted. It must not block.
type Follower = Box<dyn Fn(&str, &str, Option<&str>) -> Result<()> + Send + Sync>;

pub struct Feed {
    database: Database,
    follower: OnceLock<Follower>,
    /// All records up to this version have been applied.
    version: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The kinds and ids of the records that exist.
    known: HashSet<(String, String)>,
    /// This server's own writes, which their callers apply.
    own_versions: HashSet<u64>,
    /// When the last reading began, and how it ended.
    last_read: Option<(Instant, Result<()>)>,
}

impl Feed {
    pub(super) fn new(database: Database) -> Self {
        Self {
            database,
            follower: OnceLock::new(),
            version: AtomicU64::new(0),
            state: Mutex::default(),
        }
    }

    pub fn set_follower(&self, follower: Follower) {
        _ = self.follower.set(follower);
    }

    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Applies all that was written before this call. Calls at the same time share one query.
    pub async fn catch_up(&self) -> Result<()> {
        let asked_at = Instant::now();
        let mut state = self.state.lock().await;
        if let Some((started_at, outcome)) = &state.last_read
            && *started_at >= asked_at
        {
            return outcome.clone();
        }
        let started_at = Instant::now();
        let read = self.database.records_after(self.version()).await;
        let outcome = read.map(|(records, version)| self.apply(&mut state, records, version));
        let outcome = outcome.map_err(Into::into);
        state.last_read = Some((started_at, outcome.clone()));
        outcome
    }

    /// Reads all records. Deletions are not kept for a server that has no lease.
    pub(super) async fn reload(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        let (mut records, version) = self.database.records_after(0).await?;
        let mut missing = state.known.clone();
        for record in &records {
            missing.remove(&(record.kind.clone(), record.id.clone()));
        }
        records.retain(|record| record.version > self.version());
        records.extend(missing.into_iter().map(|(kind, id)| Record {
            kind,
            id,
            version,
            body: None,
        }));
        state.own_versions.clear();
        self.apply(&mut state, records, version);
        Ok(())
    }

    /// The caller holds the lock of the record's key, and changes its own copy. Returns the version.
    pub async fn write(
        &self,
        kind: &str,
        id: &str,
        body: Option<&str>,
        folders: &FolderChanges,
    ) -> Result<u64> {
        let mut state = self.state.lock().await;
        let version = self.database.write_record(kind, id, body, folders).await?;
        state.own_versions.insert(version);
        state.set_known(kind, id, body.is_some());
        Ok(version)
    }

    fn apply(&self, state: &mut State, mut records: Vec<Record>, version: u64) {
        records.retain(|record| !state.own_versions.contains(&record.version));
        records.sort_by_key(|record| !(record.kind == FIRST_KIND && record.body.is_some()));
        for Record { kind, id, body, .. } in records {
            state.set_known(&kind, &id, body.is_some());
            if let Some(follower) = self.follower.get()
                && let Err(problem) = follower(&kind, &id, body.as_deref())
            {
                tracing::error!(
                    kind,
                    id,
                    error = problem.detail,
                    "cannot use a shared record"
                );
            }
        }
        state.own_versions.retain(|own| *own > version);
        self.version.store(version, SeqCst);
    }
}

impl State {
    fn set_known(&mut self, kind: &str, id: &str, exists: bool) {
        let name = (kind.into(), id.into());
        if exists {
            self.known.insert(name);
        } else {
            self.known.remove(&name);
        }
    }
}
