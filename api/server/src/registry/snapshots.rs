//! Saved copies of sandboxes, from which new ones start.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::task::spawn_blocking;

use super::{Entry, Kept, Snapshot};
use crate::{Code, Key, Result, Server, detached, lock, secret};

const LONGEST_NAME: usize = 128;

impl Server {
    /// Saves a copy of a sandbox, which goes on. A name that is taken moves to the new snapshot,
    /// and the old one keeps its id.
    pub(crate) async fn snapshot(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        name: Option<String>,
        kept: Kept,
    ) -> Result<Arc<Snapshot>> {
        name.iter()
            .try_for_each(|name| self.check_name(&entry.key, name))?;
        self.check_snapshot_quota(&entry.key, 1)?;
        let server = self.clone();
        let lease = self.lease(entry).await?;
        let shape = entry.read(|record| record.shape);
        let room = self.admission.admit_snapshot(&entry.key, shape).await?;
        let record = entry.record();
        let snapshot = Snapshot {
            // Longer than a sandbox's id, with which it shares the store.
            id: secret::random::<10>()?,
            key: record.key,
            name,
            sandbox: record.id,
            shape: record.shape,
            env: record.env,
            created_at: Timestamp::now(),
            kept,
            adapter: record.adapter,
        };
        detached(async move {
            let saved = lease.save(&server.store, &snapshot.id).await;
            lease.entry.count_layers();
            saved?;
            let store = server.store.clone();
            let id = snapshot.id.clone();
            let saved = spawn_blocking(move || store.inspect(&id)).await?;
            server.count_save(&snapshot.key, &snapshot.id, saved);
            drop(room);
            let stored = server.keep(&lease.entry.key, &snapshot).await;
            if stored.is_err() {
                _ = server.remove_snapshot(&snapshot).await;
            }
            stored
        })
        .await
    }

    /// A key's snapshots, oldest first.
    pub(crate) fn snapshots(&self, key: &Key) -> Vec<Arc<Snapshot>> {
        let mut own = Vec::from_iter(
            lock(&self.snapshots)
                .values()
                .filter(|it| it.key == key.id())
                .cloned(),
        );
        own.sort_by_key(|snapshot| snapshot.created_at);
        own
    }

    pub(crate) fn find_snapshot(&self, key: &Key, id_or_name: &str) -> Result<Arc<Snapshot>> {
        let own = self.snapshots(key);
        (own.iter().find(|it| it.id == id_or_name))
            .or_else(|| {
                own.iter()
                    .rfind(|it| it.name.as_deref() == Some(id_or_name))
            })
            .cloned()
            .ok_or_else(|| {
                Code::NotFound.because(format!("the snapshot {id_or_name:?} was not found"))
            })
    }

    /// Sandboxes that came from it go on.
    pub(crate) async fn remove_snapshot(self: &Arc<Self>, snapshot: &Snapshot) -> Result<()> {
        let (server, id) = (self.clone(), snapshot.id.clone());
        let key = snapshot.key.clone();
        detached(async move {
            server.snapshot_shelf.remove(&id).await?;
            lock(&server.snapshots).remove(&id);
            server.discard_saved(&key, &id).await
        })
        .await
    }

    async fn keep(&self, key: &Key, snapshot: &Snapshot) -> Result<Arc<Snapshot>> {
        let shared = Arc::new(snapshot.clone());
        lock(&self.snapshots).insert(snapshot.id.clone(), shared.clone());
        self.check_snapshot_quota(key, 0)?;
        self.snapshot_shelf
            .put(&snapshot.id, snapshot.clone())
            .await?;
        for old in self.snapshots(key) {
            if old.name.is_some()
                && old.name == snapshot.name
                && old.created_at < snapshot.created_at
            {
                let old = Snapshot {
                    name: None,
                    ..Snapshot::clone(&old)
                };
                self.snapshot_shelf.put(&old.id, old.clone()).await?;
                (lock(&self.snapshots).entry(old.id.clone())).and_modify(|it| *it = Arc::new(old));
            }
        }
        Ok(shared)
    }

    fn check_name(&self, key: &Key, name: &str) -> Result<()> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || name.len() > LONGEST_NAME
            || !name.bytes().all(is_plain)
        {
            return Err(Code::Invalid.because(format_args!(
                "a snapshot's name is 1 to {LONGEST_NAME} letters, digits, '-', '_', '.' or ':', and starts with a letter or digit"
            )));
        }
        match self.template(key, name).is_some() {
            true => Err(Code::Conflict.because(format!("{name:?} is the name of a template"))),
            false => Ok(()),
        }
    }

    fn check_snapshot_quota(&self, key: &Key, more: usize) -> Result<()> {
        key.check_valid()?;
        let most = key.profile.settings.snapshots;
        match self.snapshots(key).len() + more > most {
            true => {
                Err(Code::Busy.because(format!("this key may have {most} snapshots; remove one")))
            }
            false => Ok(()),
        }
    }
}
