//! New sandboxes: from a template, from a snapshot, or as forks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use spacelet_vmm::{SandboxBuilder, internal};

use super::audit::AuditLog;
use super::record::{Saves, after};
use super::tokens::Tokens;
use super::{Entry, Kept, Lifetime, OnTimeout, Record, State};
use crate::admission::{Seat, Start};
use crate::config::DEFAULT_TEMPLATE;
use crate::{Code, Egress, Key, Result, Server, detached, e2b, lock};

const MOST_METADATA_BYTES: usize = 64 << 10;
const MOST_ENV_BYTES: usize = 128 << 10;

/// What a new sandbox is to be. What is `None` comes from the key's profile.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// A template's name, or the id or name of one of the key's snapshots.
    pub template: Option<String>,
    /// Of that snapshot.
    pub kept: Kept,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub egress: Egress,
    pub timeout: Option<Duration>,
    pub on_timeout: OnTimeout,
    pub kept_on_timeout: Kept,
    pub idle_timeout: Option<Duration>,
    pub auto_resume: bool,
    pub retention: Option<Duration>,
}

impl Server {
    pub(crate) async fn create(self: &Arc<Self>, key: &Arc<Key>, spec: Spec) -> Result<Arc<Entry>> {
        let secret_hash = key.secret_hash();
        let settings = &key.profile.settings;
        let lifetime = Lifetime {
            timeout_ms: key.timeout_ms(spec.timeout)?,
            on_timeout: spec.on_timeout,
            kept_on_timeout: spec.kept_on_timeout,
            idle_timeout_ms: (spec.idle_timeout.or(settings.idle_timeout.map(|it| it.0)))
                .map(millis),
            auto_resume: spec.auto_resume,
            retention_ms: key.retention_ms(spec.retention)?,
        };
        check_size("metadata", &spec.metadata, MOST_METADATA_BYTES)?;
        check_env(&spec.env)?;
        self.make_room_for_records(key, 1).await?;
        let mut launch = self
            .launch(key, spec.template.as_deref(), &spec.egress, spec.kept)
            .await?;
        key.check_secret(&secret_hash)?;
        launch.env.extend(spec.env);
        let now = Timestamp::now();
        let pattern = Record {
            id: String::new(),
            key: key.id().into(),
            tokens: Tokens::default(),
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
            kept: launch.kept,
            reason: None,
            adapter: launch.adapter,
            at_last_save: None,
            saves: Saves::default(),
        };
        let (server, key) = (self.clone(), key.clone());
        detached(async move {
            server
                .register(key, pattern, launch.builder, launch.seat)
                .await
        })
        .await
    }

    /// Starts `count` copies, or none. Each has its own id, tokens and timeout, and else is as the parent.
    pub(crate) async fn fork(
        self: &Arc<Self>,
        parent: &Arc<Entry>,
        count: u32,
        timeout: Option<Duration>,
    ) -> Result<Vec<Arc<Entry>>> {
        let (server, key) = (self.clone(), parent.key.clone());
        let secret_hash = key.secret_hash();
        let asked = timeout.map(|_| key.timeout_ms(timeout)).transpose()?;
        self.make_room_for_records(&key, count as usize).await?;
        // In this order, since the lease may resume the parent.
        let (lease, mut pattern) = (self.lease(parent).await?, parent.record());
        pattern.lifetime.timeout_ms = asked.unwrap_or(pattern.lifetime.timeout_ms);
        pattern.at_last_save = None;
        pattern.saves = Saves::default();
        let policy = key.profile.policy(&pattern.egress)?;
        self.make_room_on_disk(&key, count, pattern.shape).await?;
        // The copies keep what the parent has written, and the parent may write as much again.
        let frozen = (self.admission).reserve_now(&key, internal::unshared_disk(&lease)?);
        let seats = self
            .admission
            .admit(&key, count, pattern.shape, Start::New)
            .await?;
        detached(async move {
            key.check_secret(&secret_hash)?;
            let template = lease.to_template().await?;
            lease.entry.count_layers();
            drop(frozen);
            let mut children = Vec::new();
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
        let sandbox = self.start(builder, &audit, record.kept).await?;
        if record.kept == Kept::Files {
            e2b::note_boot(&mut record.adapter);
        }
        (record.id, record.tokens) = (sandbox.id().into(), Tokens::generate()?);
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

    async fn make_room_for_records(self: &Arc<Self>, key: &Key, more: usize) -> Result<()> {
        key.check_valid()?;
        let most = key.profile.settings.sandboxes;
        self.make_room(key, |removed| {
            self.count(key) + more <= most + removed.len()
        })
        .await?;
        self.check_quota(key, more)
    }

    fn check_quota(&self, key: &Key, more: usize) -> Result<()> {
        key.check_valid()?;
        let most = key.profile.settings.sandboxes;
        if self.count(key) + more > most {
            let detail = format!("this key may have {most} sandboxes; remove one");
            return Err(Code::Busy.because(detail));
        }
        Ok(())
    }

    fn count(&self, key: &Key) -> usize {
        let is_own = |entry: &&Arc<Entry>| entry.key.id() == key.id();
        lock(&self.entries).values().filter(is_own).count()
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
