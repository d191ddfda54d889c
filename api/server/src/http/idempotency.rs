//! Makes a repeated request with the same `Idempotency-Key` return what the first one created.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use serde::Serialize;
use spacelet_cluster::Attempt as SharedState;
use tokio::time::{sleep, timeout};

use crate::core::{Cluster, Key, SandboxEntry, SandboxSpec, Server, SnapshotRecord, SnapshotSpec};
use crate::sync::{lock, run_detached};
use crate::{Code, Problem, Result, secret};

const RETENTION: Duration = Duration::from_secs(24 * 3600);
const MAX_ENTRIES_PER_KEY: usize = 10_000;
const MAX_HEADER_BYTES: usize = 255;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The router gives this to the adapters as an `Extension`.
pub struct IdempotencyCache {
    /// By the id of the caller's key.
    entries: Mutex<HashMap<String, ByHeader>>,
    /// How long a repeat waits for the attempts before it.
    wait_timeout: Duration,
    cluster: Option<Arc<Cluster>>,
}

type ByHeader = HashMap<Vec<u8>, CacheEntry>;

struct CacheEntry {
    request_hash: String,
    created_at: Instant,
    ids: CreatedIds,
}

/// Locked during each attempt. A failure leaves it `None`, so that the next attempt runs.
type CreatedIds = Arc<tokio::sync::Mutex<Option<Vec<String>>>>;

/// A request's right to create something, unless an earlier copy of the request has done so.
pub struct Attempt {
    /// `None` if the request has no `Idempotency-Key`.
    ids: Option<CreatedIds>,
    shared: Option<SharedKey>,
    wait_timeout: Duration,
}

/// An `Idempotency-Key` in a cluster's database, where the other servers see it too.
struct SharedKey {
    cluster: Arc<Cluster>,
    id: String,
    request_hash: String,
}

impl IdempotencyCache {
    pub fn new(wait_timeout: Duration, cluster: Option<Arc<Cluster>>) -> Self {
        Self {
            cluster,
            entries: Mutex::default(),
            wait_timeout,
        }
    }

    pub fn forget(&self, key: &Key) {
        lock(&self.entries).remove(key.id());
    }

    /// Records `request`, which must equal any earlier request with the same `Idempotency-Key`.
    pub fn begin(
        &self,
        headers: &HeaderMap,
        key: &Key,
        request: impl Serialize,
    ) -> Result<Attempt> {
        let mut attempt = Attempt {
            ids: None,
            shared: None,
            wait_timeout: self.wait_timeout,
        };
        if let Some(header) = headers.get("idempotency-key") {
            let request_hash = secret::hash(&serde_json::json!(request).to_string());
            attempt.ids = Some(self.record(header.as_bytes(), key, &request_hash)?);
            attempt.shared = self.cluster.clone().map(|cluster| SharedKey {
                cluster,
                id: secret::hash(&format!("{} {}", key.id(), secret::hex(header.as_bytes()))),
                request_hash,
            });
        }
        Ok(attempt)
    }

    fn record(&self, header: &[u8], key: &Key, request_hash: &str) -> Result<CreatedIds> {
        if !(1..=MAX_HEADER_BYTES).contains(&header.len()) {
            return Err(Code::Invalid.because(format!(
                "an Idempotency-Key has 1 to {MAX_HEADER_BYTES} bytes"
            )));
        }
        let mut all_entries = lock(&self.entries);
        let entries = all_entries.entry(key.id().into()).or_default();
        entries.retain(|_, entry| entry.created_at.elapsed() < RETENTION);
        if entries.len() >= MAX_ENTRIES_PER_KEY && !entries.contains_key(header) {
            let oldest = entries.values().map(|entry| entry.created_at).min();
            entries.retain(|_, entry| Some(entry.created_at) != oldest);
        }
        let entry = entries.entry(header.into()).or_insert_with(|| CacheEntry {
            request_hash: request_hash.into(),
            created_at: Instant::now(),
            ids: Arc::default(),
        });
        // A cluster's database knows which request came first.
        if entry.request_hash != request_hash && self.cluster.is_none() {
            return Err(mismatch());
        }
        Ok(entry.ids.clone())
    }
}

impl Attempt {
    pub async fn create_sandbox(
        self,
        server: &Server,
        key: &Arc<Key>,
        spec: SandboxSpec,
    ) -> Result<Arc<SandboxEntry>> {
        let sandboxes = server.sandboxes.clone();
        let owner = key.clone();
        let create = async move { Ok(vec![sandboxes.create(&owner, spec).await?.id.clone()]) };
        server
            .sandboxes
            .view(key, &self.run_once(create).await?[0])
            .await
    }

    /// On a repeat, a copy that has since been removed is an error in the list.
    pub async fn fork(
        self,
        server: &Server,
        parent: Arc<SandboxEntry>,
        count: u32,
        timeout: Option<Duration>,
    ) -> Result<Vec<Result<Arc<SandboxEntry>>>> {
        let sandboxes = server.sandboxes.clone();
        let key = parent.key.clone();
        let fork = async move {
            let children = sandboxes.fork(&parent, count, timeout).await?;
            Ok(children.iter().map(|child| child.id.clone()).collect())
        };
        let mut children = Vec::new();
        for id in self.run_once(fork).await? {
            children.push(server.sandboxes.view(&key, &id).await);
        }
        Ok(children)
    }

    pub async fn take_snapshot(
        self,
        server: &Server,
        entry: Arc<SandboxEntry>,
        spec: SnapshotSpec,
    ) -> Result<Arc<SnapshotRecord>> {
        let sandboxes = server.sandboxes.clone();
        let key = entry.key.clone();
        let take = async move {
            Ok(vec![
                sandboxes.take_snapshot(&entry, spec).await?.id.clone(),
            ])
        };
        server.snapshots.find(&key, &self.run_once(take).await?[0])
    }

    /// Returns the ids from `create`, or from the first attempt that succeeded.
    async fn run_once(
        self,
        create: impl Future<Output = Result<Vec<String>>> + Send + 'static,
    ) -> Result<Vec<String>> {
        let Some(ids) = self.ids else {
            return create.await;
        };
        // The wait is not detached, so that a repeat stops waiting when its client disconnects.
        let mut ids = timeout(self.wait_timeout, ids.lock_owned())
            .await
            .map_err(|_| under_way())?;
        match (self.shared, &*ids) {
            (Some(shared), _) => {
                run_detached(shared.run_once(create, ids, self.wait_timeout)).await
            }
            (None, Some(ids)) => Ok(ids.clone()),
            (None, None) => {
                run_detached(async move { Ok(ids.insert(create.await?).clone()) }).await
            }
        }
    }
}

impl SharedKey {
    /// `guard` keeps this server's other attempts waiting until the database knows how this one ended.
    async fn run_once(
        self,
        create: impl Future<Output = Result<Vec<String>>>,
        guard: impl Send + 'static,
        wait_timeout: Duration,
    ) -> Result<Vec<String>> {
        let server = self.cluster.check_lease()?;
        let started_at = Instant::now();
        let outcome = loop {
            match self
                .cluster
                .database
                .begin_attempt(&self.id, &self.request_hash, &server)
                .await
            {
                Ok(SharedState::Begun) => break create.await,
                Ok(SharedState::Done(ids)) => return Ok(ids),
                Ok(SharedState::Mismatch) => return Err(mismatch()),
                Ok(SharedState::UnderWay) if started_at.elapsed() > wait_timeout => {
                    return Err(under_way());
                }
                Ok(SharedState::UnderWay) => sleep(POLL_INTERVAL).await,
                Err(error) => break Err(error.into()),
            }
        };
        let ids = outcome.clone().ok();
        if self.end(&server, ids.as_deref()).await.is_err() {
            tokio::spawn(async move {
                while self.end(&server, ids.as_deref()).await.is_err() {
                    sleep(RETRY_DELAY).await;
                }
                drop(guard);
            });
        }
        outcome
    }

    async fn end(&self, server: &str, ids: Option<&[String]>) -> Result<()> {
        Ok(self
            .cluster
            .database
            .end_attempt(&self.id, server, ids)
            .await?)
    }
}

fn mismatch() -> Problem {
    Code::Conflict.because("this Idempotency-Key was sent with another request")
}

fn under_way() -> Problem {
    Code::Busy.because("a request with this Idempotency-Key is still under way")
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    /// Makes attempts that share one `Idempotency-Key`.
    fn attempts() -> impl Fn(Duration) -> Attempt {
        let ids = CreatedIds::default();
        move |wait_timeout| Attempt {
            ids: Some(ids.clone()),
            shared: None,
            wait_timeout,
        }
    }

    async fn create(id: &str) -> Result<Vec<String>> {
        Ok(vec![id.into()])
    }

    /// Starts an attempt whose client disconnects. The attempt ends with the result that is sent.
    fn abandon(attempt: Attempt) -> oneshot::Sender<Result<Vec<String>>> {
        let (sender, outcome) = oneshot::channel();
        let first = attempt.run_once(async { outcome.await.unwrap() });
        assert!(first.now_or_never().is_none());
        sender
    }

    #[tokio::test]
    async fn a_repeat_times_out_and_a_later_repeat_gets_the_first_result() {
        let attempt = attempts();
        let first = abandon(attempt(LONG));
        let repeat = attempt(Duration::from_millis(10)).run_once(create("second"));
        let problem = timeout(LONG, repeat).await.unwrap().unwrap_err();
        assert_eq!(problem.code, Code::Busy);
        first.send(create("first").await).unwrap();
        assert_eq!(
            attempt(LONG).run_once(create("third")).await.unwrap(),
            ["first"]
        );
    }

    #[tokio::test]
    async fn a_repeat_whose_client_has_disconnected_creates_nothing() {
        let attempt = attempts();
        let first = abandon(attempt(LONG));
        assert!(
            attempt(LONG)
                .run_once(create("second"))
                .now_or_never()
                .is_none()
        );
        tokio::task::yield_now().await;
        first.send(Err(Code::Busy.because("no room"))).unwrap();
        assert_eq!(
            attempt(LONG).run_once(create("third")).await.unwrap(),
            ["third"]
        );
    }
}
