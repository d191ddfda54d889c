//! New sandboxes: from a template, from a snapshot, or as forks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jiff::Timestamp;
use spacelet_vmm::proxy::Policy;
use spacelet_vmm::{Async, Sandbox, SandboxBuilder};
use tokio::sync::RwLockReadGuard;
use tokio::task::spawn_blocking;

use super::audit::AuditLog;
use super::record::after;
use super::{Entry, Lifetime, OnTimeout, Record, State};
use crate::server::admission::{Seat, stopping};
use crate::server::config::DEFAULT_TEMPLATE;
use crate::server::templates::Shape;
use crate::server::{Code, Egress, Key, Result, Server, detached, lock, secret};

const MOST_METADATA_BYTES: usize = 64 << 10;
const MOST_ENV_BYTES: usize = 128 << 10;

/// What a new sandbox is to be. What is `None` comes from the key's profile.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// A template's name, or the id or name of one of the key's snapshots.
    pub template: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub egress: Egress,
    pub timeout: Option<Duration>,
    pub on_timeout: OnTimeout,
    pub idle_timeout: Option<Duration>,
    pub auto_resume: bool,
    pub retention: Option<Duration>,
}

/// A sandbox that is admitted, and about to start.
pub struct Launch {
    pub builder: SandboxBuilder,
    pub seat: Seat,
    /// The variables that come with a snapshot.
    pub env: BTreeMap<String, String>,
    shape: Shape,
    adapter: serde_json::Value,
}

impl Server {
    /// Waits for room, and readies a sandbox that nothing records.
    pub async fn launch(
        &self,
        key: &Key,
        template: Option<&str>,
        egress: &Egress,
    ) -> Result<Launch> {
        let (name, policy) = (
            template.unwrap_or(DEFAULT_TEMPLATE),
            key.profile.grant(egress)?,
        );
        let (template, shape, env, seat);
        let mut adapter = serde_json::Value::Null;
        if let Some(offer) = self.templates.get(name) {
            (shape, env) = (offer.shape(), BTreeMap::new());
            template = offer.open().await?;
            seat = self.admission.admit_one(key, shape.memory).await?;
        } else {
            let snapshot = self.find_snapshot(key, name).map_err(|_| {
                Code::NotFound.because(format!("the template or snapshot {name:?} was not found"))
            })?;
            (shape, env) = (snapshot.shape, snapshot.env.clone());
            adapter = snapshot.adapter.clone();
            seat = self.admission.admit_one(key, shape.memory).await?;
            let store = self.store.clone();
            template = spawn_blocking(move || store.template(&snapshot.id)).await??;
        }
        let builder = self.wire(template.sandbox(), policy);
        Ok(Launch {
            builder,
            seat,
            env,
            shape,
            adapter,
        })
    }

    pub async fn create(self: &Arc<Self>, key: &Arc<Key>, spec: Spec) -> Result<Arc<Entry>> {
        let settings = &key.profile.settings;
        let lifetime = Lifetime {
            timeout_ms: key.timeout_ms(spec.timeout)?,
            on_timeout: spec.on_timeout,
            idle_timeout_ms: (spec.idle_timeout.or(settings.idle_timeout.map(|it| it.0)))
                .map(millis),
            auto_resume: spec.auto_resume,
            retention_ms: key.retention_ms(spec.retention)?,
        };
        check_size("metadata", &spec.metadata, MOST_METADATA_BYTES)?;
        check_env(&spec.env)?;
        self.make_room(key, 1).await?;
        let mut launch = self
            .launch(key, spec.template.as_deref(), &spec.egress)
            .await?;
        launch.env.extend(spec.env);
        let now = Timestamp::now();
        let pattern = Record {
            id: String::new(),
            key: key.id().into(),
            token: String::new(),
            template: spec.template.unwrap_or(DEFAULT_TEMPLATE.into()),
            shape: launch.shape,
            metadata: spec.metadata,
            env: launch.env,
            egress: spec.egress,
            lifetime,
            created_at: now,
            state: State::Running,
            since: now,
            deadline: now,
            resumes_at_start: false,
            reason: None,
            adapter: launch.adapter,
        };
        let (server, key) = (self.clone(), key.clone());
        detached(async move {
            server
                .register(key, pattern, launch.builder, launch.seat)
                .await
        })
        .await
    }

    /// Starts `count` copies, or none. Each has its own id, token and timeout, and else is as the parent.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Arc<Entry>,
        count: u32,
        timeout: Option<Duration>,
    ) -> Result<Vec<Arc<Entry>>> {
        let (server, key, mut pattern) = (self.clone(), parent.key.clone(), parent.record());
        if timeout.is_some() {
            pattern.lifetime.timeout_ms = key.timeout_ms(timeout)?;
        }
        self.make_room(&key, count as usize).await?;
        let policy = key.profile.policy(&pattern.egress)?;
        let lease = self.lease(parent).await?;
        let seats = self
            .admission
            .admit(&key, count, pattern.shape.memory)
            .await?;
        detached(async move {
            let (template, mut children) = (lease.to_template().await?, Vec::new());
            for seat in seats {
                let builder = server.wire(template.sandbox(), policy.clone());
                match server
                    .register(key.clone(), pattern.clone(), builder, seat)
                    .await
                {
                    Ok(child) => children.push(child),
                    Err(problem) => {
                        for child in &children {
                            _ = server.remove(child).await;
                        }
                        return Err(problem);
                    }
                }
            }
            Ok(children)
        })
        .await
    }

    async fn register(
        self: &Arc<Self>,
        key: Arc<Key>,
        mut record: Record,
        builder: SandboxBuilder,
        seat: Seat,
    ) -> Result<Arc<Entry>> {
        let _starting = self.begin_start().await?;
        let audit = Arc::<AuditLog>::default();
        let sandbox = self.start(builder, &audit).await?;
        (record.id, record.token) = (sandbox.id().into(), secret::random::<24>()?);
        record.enter(State::Running);
        record.created_at = record.since;
        record.deadline = after(record.since, record.lifetime.timeout_ms);
        let entry = Entry::new(key, record, audit);
        entry.install(sandbox, seat);
        let turn = entry.turn.lock().await;
        lock(&self.entries).insert(entry.id.clone(), entry.clone());
        // Others may have been admitted meanwhile.
        let kept = match self.check_quota(&entry.key, 0) {
            Ok(()) => self.entry_shelf.put(&entry.id, entry.record()).await,
            refused => refused,
        };
        drop(turn);
        if let Err(problem) = kept {
            _ = self.remove(&entry).await;
            return Err(problem);
        }
        tracing::info!(sandbox = entry.id, "created");
        Ok(entry)
    }

    /// Holds off the server's stop, unless that has begun.
    pub(super) async fn begin_start(&self) -> Result<RwLockReadGuard<'_, ()>> {
        let starting = self.starts.read().await;
        (!self.is_stopping.load(SeqCst))
            .then_some(starting)
            .ok_or_else(stopping)
    }

    pub(super) fn wire(&self, builder: SandboxBuilder, policy: Arc<Policy>) -> SandboxBuilder {
        match &self.network {
            Some(network) => builder.policy(policy).network(network.clone()),
            None => builder.policy(policy),
        }
    }

    /// Returns once the guest runs.
    pub(super) async fn start(
        &self,
        builder: SandboxBuilder,
        audit: &Arc<AuditLog>,
    ) -> Result<Sandbox<Async>> {
        let audit = audit.clone();
        let builder = builder.audit(move |event| audit.push(event));
        let start = || builder.start().and_then(|it| Ok((it.timings()?, it)));
        let started = spawn_blocking(start).await?;
        let (timings, sandbox) = started.map_err(|error| Code::Internal.because(error))?;
        self.metrics.time_restore(timings);
        Ok(sandbox.into_async())
    }

    /// The records of lost sandboxes give way, the oldest first.
    async fn make_room(self: &Arc<Self>, key: &Key, more: usize) -> Result<()> {
        if self.check_quota(key, more).is_err() {
            for entry in self.list(key) {
                if entry.state() == State::Lost && self.check_quota(key, more).is_err() {
                    self.remove(&entry).await?;
                }
            }
        }
        self.check_quota(key, more)
    }

    fn check_quota(&self, key: &Key, more: usize) -> Result<()> {
        if key.is_revoked() {
            return Err(Code::Unauthorized.because("the key is revoked"));
        }
        let most = key.profile.settings.sandboxes;
        let counts = |entry: &&Arc<Entry>| entry.key.id() == key.id();
        match lock(&self.entries).values().filter(counts).count() + more > most {
            true => {
                Err(Code::Busy.because(format!("this key may have {most} sandboxes; remove one")))
            }
            false => Ok(()),
        }
    }
}

impl Key {
    /// The timeout that was asked for if this key may have it, or else its default.
    pub fn timeout_ms(&self, asked: Option<Duration>) -> Result<u64> {
        let settings = &self.profile.settings;
        within(
            "timeout",
            asked.unwrap_or(settings.timeout.0),
            settings.max_timeout.0,
        )
    }

    pub(super) fn retention_ms(&self, asked: Option<Duration>) -> Result<Option<u64>> {
        let most = self.profile.settings.retention.map(|time| time.0);
        let check = |time| within("retention", time, most.unwrap_or(Duration::MAX));
        asked.or(most).map(check).transpose()
    }
}

fn within(what: &str, time: Duration, most: Duration) -> Result<u64> {
    match time > most {
        true => Err(Code::Invalid.because(format!(
            "the {what} is {time:?}, but this key's may be at most {most:?}"
        ))),
        false => Ok(millis(time)),
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

fn check_size(what: &str, map: &BTreeMap<String, String>, most: usize) -> Result<()> {
    match map
        .iter()
        .map(|(name, value)| name.len() + value.len() + 1)
        .sum::<usize>()
        > most
    {
        true => Err(Code::Invalid.because(format!("the {what} is over {} KiB", most >> 10))),
        false => Ok(()),
    }
}

/// A bad variable would otherwise fail every later command.
fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Code::Invalid.because(format_args!(
                "the variable {name:?} needs a name without `=`, and may hold no NUL byte"
            )));
        }
    }
    check_size("environment", env, MOST_ENV_BYTES - 1)
}
