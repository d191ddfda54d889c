//! Many runs, a few at a time, each with a result of its own.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::job::Admitted;
use super::request::{RunPlan, RunRequest};
use crate::core::{FIRST_KEY_ID, Key, Server};
use crate::http::errors::ProblemDocument;
use crate::report::Report;
use crate::sync::lock;
use crate::{Code, Problem, Result};

/// The fields in which a run adds to the defaults, and doesn't replace them.
const MERGED_FIELDS: [&str; 4] = ["env", "files", "files_base64", "policy"];
/// Each pair is two ways to give the same thing, so a run's value of one replaces a default of the other.
const STDIN_FIELDS: [&str; 2] = ["stdin", "stdin_base64"];
const FILE_FIELDS: [&str; 2] = ["files", "files_base64"];
/// How soon a run asks for room again, unless one of its own batch ends first.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Any fields of a run's request.
pub type RunFields = Map<String, Value>;

/// One line of a batch's stream.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum BatchLine {
    /// The run with this index has ended.
    Result {
        index: usize,
        #[serde(flatten)]
        result: Box<Report>,
    },
    /// The run with this index could not be carried out. With no index, the batch can't go on.
    Problem {
        #[serde(skip_serializing_if = "Option::is_none")]
        index: Option<usize>,
        #[serde(flatten)]
        problem: ProblemDocument,
    },
    /// The last line, once every run has had its own.
    Done,
}

/// What the runs of one batch share.
pub struct Batch {
    server: Arc<Server>,
    key: Arc<Key>,
    secret_hash: String,
    defaults: RunFields,
    concurrency: usize,
    /// Held by the one run that is being admitted, so that no other holds a copy of the defaults yet.
    admission_lock: tokio::sync::Mutex<()>,
    progress: Mutex<Progress>,
    run_ended: Notify,
}

struct Progress {
    running: usize,
    /// When a run last began to wait for room, or ended.
    last_change: Instant,
}

impl Batch {
    /// A batch of the server's first key. By default it runs one program for each CPU at once.
    pub fn of_first_key(
        server: Arc<Server>,
        defaults: RunFields,
        concurrency: Option<NonZeroUsize>,
    ) -> Result<Self> {
        let key = server.keys.get(FIRST_KEY_ID)?;
        Self::new(server, key, defaults, concurrency)
    }

    pub(super) fn new(
        server: Arc<Server>,
        key: Arc<Key>,
        defaults: RunFields,
        concurrency: Option<NonZeroUsize>,
    ) -> Result<Self> {
        let max_running = server
            .config
            .limits
            .running
            .get()
            .min(key.profile.max_running());
        let concurrency = concurrency
            .or_else(|| available_parallelism().ok())
            .map_or(1, NonZeroUsize::get)
            .min(max_running.max(1) as usize);
        let batch = Self {
            secret_hash: key.secret_hash(),
            server,
            key,
            defaults,
            concurrency,
            admission_lock: Default::default(),
            progress: Mutex::new(Progress {
                running: 0,
                last_change: Instant::now(),
            }),
            run_ended: Notify::new(),
        };
        let code = batch.defaults.get("code").cloned().unwrap_or("".into());
        batch
            .plan(RunFields::from_iter([("code".into(), code)]))
            .map_err(|problem| problem.code.because(format!("the defaults: {problem}")))?;
        Ok(batch)
    }

    /// Takes `runs` only as fast as they end, and yields their lines in that order. An error among
    /// them becomes that run's problem. Dropping the stream ends the sandboxes.
    pub fn run(self, runs: impl Stream<Item = Result<RunFields>>) -> impl Stream<Item = BatchLine> {
        let batch = Arc::new(self);
        let concurrency = batch.concurrency;
        let start = move |(index, fields)| {
            // As a task, a run frees its room even while the stream isn't read.
            let mut task = JoinSet::new();
            task.spawn(batch.clone().run_one(fields));
            async move {
                let result = task.join_next().await.expect("one task was spawned");
                BatchLine::new(index, result.unwrap_or_else(|error| Err(error.into())))
            }
        };
        let lines = runs.enumerate().map(start).buffer_unordered(concurrency);
        stream::unfold(Some(Box::pin(lines)), async |lines| {
            let mut lines = lines?;
            let line = lines.next().await.unwrap_or(BatchLine::Done);
            let is_last = matches!(
                line,
                BatchLine::Done | BatchLine::Problem { index: None, .. }
            );
            Some((line, (!is_last).then_some(lines)))
        })
    }

    async fn run_one(self: Arc<Self>, fields: Result<RunFields>) -> Result<Report> {
        let admitting = self.admission_lock.lock().await;
        let plan = self.plan(fields?)?;
        let admitted = self.admit(&plan).await?;
        lock(&self.progress).running += 1;
        drop(admitting);
        let report = admitted.report(plan).await;
        {
            let mut progress = lock(&self.progress);
            progress.running -= 1;
            progress.last_change = Instant::now();
        }
        self.run_ended.notify_one();
        report
    }

    fn plan(&self, fields: RunFields) -> Result<RunPlan> {
        let merged = Value::Object(merge(self.defaults.clone(), fields));
        let request: RunRequest = serde_path_to_error::deserialize(merged)
            .map_err(|error| Code::Invalid.because(error))?;
        request.plan(&self.server, &self.key)
    }

    /// A client can't repeat a batch, so a run waits for room for as long as its batch makes progress.
    async fn admit(&self, plan: &RunPlan) -> Result<Admitted> {
        lock(&self.progress).last_change = Instant::now();
        loop {
            self.key.check_secret_unchanged(&self.secret_hash)?;
            match Admitted::new(&self.server, &self.key, self.secret_hash.clone(), plan).await {
                Err(problem) if problem.code == Code::Busy && self.makes_progress() => {
                    _ = timeout(RETRY_INTERVAL, self.run_ended.notified()).await;
                }
                admitted => {
                    return self
                        .key
                        .check_secret_unchanged(&self.secret_hash)
                        .and(admitted);
                }
            }
        }
    }

    fn makes_progress(&self) -> bool {
        let progress = lock(&self.progress);
        progress.running > 0 || progress.last_change.elapsed() < self.server.admission.queue_timeout
    }
}

impl BatchLine {
    fn new(index: usize, result: Result<Report>) -> Self {
        match result {
            Ok(report) => Self::Result {
                index,
                result: report.into(),
            },
            Err(problem) => Self::Problem {
                index: (!ends_batch(&problem)).then_some(index),
                problem: problem.into(),
            },
        }
    }
}

fn ends_batch(problem: &Problem) -> bool {
    matches!(problem.code, Code::Unauthorized | Code::Unavailable)
}

fn merge(mut merged: RunFields, run: RunFields) -> RunFields {
    if STDIN_FIELDS.iter().any(|field| run.contains_key(*field)) {
        merged.retain(|field, _| !STDIN_FIELDS.contains(&field.as_str()));
    }
    let own_files = FILE_FIELDS
        .iter()
        .filter_map(|field| run.get(*field)?.as_object());
    for path in own_files.flat_map(Map::keys) {
        for field in FILE_FIELDS {
            if let Some(Value::Object(files)) = merged.get_mut(field) {
                files.remove(path);
            }
        }
    }
    for (field, value) in run {
        match (merged.get_mut(&field), value) {
            (Some(Value::Object(defaults)), Value::Object(own))
                if MERGED_FIELDS.contains(&field.as_str()) =>
            {
                defaults.extend(own);
            }
            (_, value) => _ = merged.insert(field, value),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_run_replaces_the_defaults_but_adds_to_their_variables_and_files() {
        let defaults = json!({
            "code": "default", "args": ["a"], "stdin": "text", "policy": {"allow": ["a.test"]},
            "env": {"A": "1", "B": "1"}, "files": {"kept": "1", "replaced": "1"},
        });
        let run = json!({
            "args": ["b"], "stdin_base64": "AA==", "policy": {"deny": ["b.test"]},
            "env": {"B": "2"}, "files_base64": {"replaced": "AA=="},
        });
        let merged = merge(from_value(defaults).unwrap(), from_value(run).unwrap());
        let expected = json!({
            "code": "default", "args": ["b"], "stdin_base64": "AA==",
            "policy": {"allow": ["a.test"], "deny": ["b.test"]},
            "env": {"A": "1", "B": "2"}, "files": {"kept": "1"}, "files_base64": {"replaced": "AA=="},
        });
        assert_eq!(Value::Object(merged), expected);
    }
}
