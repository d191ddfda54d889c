//! Tests of the core on a temporary data folder. None of them starts a guest.

mod admission;
mod keys;
mod sandboxes;
mod templates;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use spacelet_store::{RecordStore, json};
use tempfile::TempDir;

use super::tokens::Tokens;
use super::{FIRST_KEY_ID, Key, Options, SandboxRecord, Server, Settings, SnapshotRecord};
use crate::{Code, Config, Result};

const FIRST_SECRET: &str = "the-first-key-of-the-tests";

struct DataFolder(TempDir);

impl DataFolder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn settings(&self, config: &str) -> Result<Settings> {
        let mut config: Config = toml::from_str(config).unwrap();
        config.data = Some(self.0.path().into());
        Settings::new(config, Options::default())
    }

    fn open(&self, config: &str) -> Arc<Server> {
        let settings = self.settings(config).unwrap();
        settings
            .ensure_first_key(Some(FIRST_SECRET.into()))
            .unwrap();
        Server::open(settings).unwrap()
    }

    fn records(&self, kind: &str) -> RecordStore {
        RecordStore::open(self.0.path().join(kind)).unwrap()
    }

    /// Stores a sandbox that has just been paused, for the next server that opens the folder.
    fn store_sandbox(&self, id: &str, key_id: &str, change: impl FnOnce(&mut SandboxRecord)) {
        let mut record: SandboxRecord =
            json::decode(include_bytes!("../golden/sandbox-v1.json")).unwrap();
        record.id = id.into();
        record.key = key_id.into();
        record.tokens = Tokens::generate().unwrap();
        record.created_at = Timestamp::now();
        record.enter(record.state);
        change(&mut record);
        self.records("sandboxes").put(id, record).unwrap();
    }

    /// Stores a snapshot named `prepared`.
    fn store_snapshot(&self, id: &str, key_id: &str) {
        let mut record: SnapshotRecord =
            json::decode(include_bytes!("../golden/snapshot-v1.json")).unwrap();
        record.id = id.into();
        record.key = key_id.into();
        self.records("snapshots").put(id, record).unwrap();
    }

    fn stored_sandbox_ids(&self) -> Vec<String> {
        let records = self.records("sandboxes").load::<SandboxRecord>().unwrap();
        let mut ids: Vec<String> = records.into_iter().map(|record| record.id).collect();
        ids.sort();
        ids
    }
}

fn first_key(server: &Server) -> Arc<Key> {
    server.keys.get(FIRST_KEY_ID).unwrap()
}

async fn add_key(server: &Server) -> (Arc<Key>, String) {
    server
        .keys
        .add("tests".into(), "default".into(), false)
        .await
        .unwrap()
}

/// The code of an error, or `None` for a success.
fn code<T>(result: Result<T>) -> Option<Code> {
    result.err().map(|problem| problem.code)
}

async fn wait_until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait)
        .await
        .unwrap();
}
