//! One program in a sandbox of its own, which ends with the request or is rewound.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use axum::Json;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use spacelet_vmm::{Error, KillHandle, Program, Sandbox, SandboxBuilder};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout_at;
use utoipa::ToSchema;

use super::events::{Event, Line};
use super::extract::{JsonBody, Seconds};
use super::mounts::{self, Mount};
use super::output::{OutputDecoder, OutputStream};
use super::streams;
use crate::core::{
    Egress, RestoreScope, RunSettings, Server, SizeRequest, VmClaims, start_failure,
};
use crate::http::extract::{Caller, ServerState};
use crate::language::Language;
use crate::report::{Report, RunRecord};
use crate::sync::lock;
use crate::{Code, Result};

/// Lets the response go out before the VM's teardown competes with it for the CPU.
const TEARDOWN_DELAY: Duration = Duration::from_millis(2);
/// How long after the program's timeout a client may still read its output.
const READER_GRACE_PERIOD: Duration = Duration::from_secs(30);
const MAX_QUEUED_LINES: usize = 8;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    /// Under 128 KiB.
    code: String,
    #[serde(default)]
    language: Language,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    stdin: String,
    /// Text files to write first, by path.
    #[serde(default)]
    files: BTreeMap<String, String>,
    /// The default is 30.
    timeout_seconds: Option<Seconds>,
    /// A template's name, or a snapshot's id or name. The default is `base`.
    template: Option<String>,
    /// This and the next two replace the template's, within the key's limits. The first use of a size is slow.
    #[schema(minimum = 1, maximum = 8)]
    cpus: Option<u8>,
    memory_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    #[serde(default)]
    policy: Egress,
    /// Up to 16, counting those that come with a snapshot.
    #[serde(default)]
    mounts: Vec<Mount>,
    /// Rewinds the sandbox afterwards, for this key's next run that asks the same. It has no effect with mounts.
    #[serde(default)]
    rewind: bool,
}

/// Run a program in a fresh sandbox
#[utoipa::path(post, path = "/v1/run", tag = "run", request_body = RunRequest, responses(
    (status = 200, description = "The result, or on request a stream that ends with it.", content(
        (Report = "application/json"), (Line = "application/x-ndjson"),
    )),
))]
pub async fn run(
    server: ServerState,
    Caller(key): Caller,
    headers: HeaderMap,
    JsonBody(request): JsonBody<RunRequest>,
) -> Result<Response> {
    let default_timeout = server.run_timeout.min(key.profile.settings.max_timeout.0);
    let timeout = request
        .timeout_seconds
        .map_or(default_timeout, |time| time.0);
    key.profile.timeout_ms(Some(timeout))?;
    let secret_hash = key.secret_hash();
    let vm = server
        .sandboxes
        .prepare_vm(
            &key,
            request.template.as_deref(),
            SizeRequest {
                cpus: request.cpus,
                memory: request.memory_bytes,
                disk: request.disk_bytes,
            },
            &request.policy,
            &mounts::records(request.mounts)?,
            RestoreScope::Everything,
        )
        .await?;
    let language = request.language.into();
    let rewinds = request.rewind && !vm.has_mounts() && server.mounts.common.is_empty();
    if !rewinds {
        server.ready.count_start(&vm.source, Some(language));
    }
    let rewind_settings =
        rewinds.then(|| RunSettings::new(&key, secret_hash, vm.source, request.policy, language));
    let rewound = rewind_settings
        .as_ref()
        .and_then(|settings| server.rewound.take(settings));
    let mut program = Program::code(language, request.code)
        .args(request.args)
        .input(request.stdin)
        .timeout(timeout);
    for (name, value) in vm.env.into_iter().chain(request.env) {
        program = program.env(name, value);
    }
    let cancellation = Arc::<Mutex<Cancellation>>::default();
    // Dropped with this future or with the response's stream, as when the client disconnects.
    let cancel_on_drop = scopeguard::guard(cancellation.clone(), cancel);
    let job = Job {
        program,
        files: request.files,
        rewound,
        rewind_settings,
        memory: vm.size.memory,
        cancellation,
        server: server.0,
    };
    let builder = vm.builder.language(language);

    if streams::is_requested(&headers) {
        let (lines, mut receiver) = mpsc::channel(MAX_QUEUED_LINES);
        let relay = OutputRelay {
            lines,
            deadline: Instant::now() + timeout + READER_GRACE_PERIOD,
            decoder: Mutex::default(),
        };
        spawn_blocking(move || {
            job.run(builder, vm.claims, Some(&relay), |result| {
                relay.finish(result)
            })
        });
        let lines = stream::poll_fn(move |context| {
            let _guard = &cancel_on_drop;
            receiver.poll_recv(context)
        });
        return Ok(streams::respond(lines.take_until(key.until_revoked())));
    }
    let (respond, result) = oneshot::channel();
    spawn_blocking(move || job.run(builder, vm.claims, None, |result| _ = respond.send(result)));
    let report = tokio::select! {
        report = result => report.map_err(|_| Code::Internal.because("the run's thread failed"))?,
        () = key.until_revoked() => Err(Code::Unauthorized.because("the key is revoked")),
    };
    Ok(Json(report?).into_response())
}

/// The part of a run that happens on a blocking thread.
struct Job {
    program: Program,
    files: BTreeMap<String, String>,
    /// A sandbox from an earlier run, to use instead of a new one.
    rewound: Option<Sandbox>,
    /// Set if the sandbox is to be rewound and kept.
    rewind_settings: Option<RunSettings>,
    memory: u64,
    cancellation: Arc<Mutex<Cancellation>>,
    server: Arc<Server>,
}

/// Shared by the request and the run's thread.
#[derive(Default)]
struct Cancellation {
    /// Set while the program runs.
    kill_handle: Option<KillHandle>,
    is_cancelled: bool,
}

fn cancel(cancellation: Arc<Mutex<Cancellation>>) {
    let mut cancellation = lock(&cancellation);
    cancellation.is_cancelled = true;
    if let Some(kill_handle) = cancellation.kill_handle.take() {
        spawn_blocking(move || kill_handle.kill());
    }
}

impl Job {
    fn run(
        mut self,
        builder: SandboxBuilder,
        claims: VmClaims,
        relay: Option<&OutputRelay>,
        respond: impl FnOnce(Result<Report>),
    ) {
        let requested = Instant::now();
        let rewound = self.rewound.take().filter(|sandbox| !sandbox.has_ended());
        let is_rewound = rewound.is_some();
        let sandbox = match rewound.map_or_else(|| builder.start(), Ok) {
            Ok(sandbox) => sandbox,
            Err(error) => return respond(Err(start_failure(error))),
        };
        {
            let mut cancellation = lock(&self.cancellation);
            if cancellation.is_cancelled {
                return;
            }
            cancellation.kill_handle = Some(sandbox.kill_handle());
        }
        let mut record = RunRecord::default();
        let ran = self.execute(&sandbox, relay, &mut record);
        let was_killed = lock(&self.cancellation).kill_handle.take().is_none();
        let can_rewind = ran.is_ok() && !was_killed;
        let result = match ran {
            Ok(()) => {
                let first_result = *record.first_result.insert(requested.elapsed());
                if is_rewound {
                    self.server.metrics.rewound_runs.inc();
                } else if let Ok(timings) = sandbox.timings() {
                    record.timings = Some(timings);
                    self.server.metrics.observe_run(timings, first_result);
                }
                Ok(record.report(self.server.clock, None))
            }
            Err(error @ Error::Stopped { .. }) => {
                Ok(record.report(self.server.clock, Some(error.into())))
            }
            Err(error) => Err(error.into()),
        };
        let finish = || {
            // Before the response, so that the client's next request is admitted.
            drop(claims);
            respond(result);
        };
        if let Some(settings) = self.rewind_settings.filter(|_| can_rewind) {
            // The VM counts against the limits until it is kept, and the next request finds it.
            let rewound = &self.server.rewound;
            rewound.rewind_and_keep(sandbox, settings, self.memory);
            finish();
        } else {
            finish();
            thread::sleep(TEARDOWN_DELAY);
        }
    }

    fn execute(
        &self,
        sandbox: &Sandbox,
        relay: Option<&OutputRelay>,
        record: &mut RunRecord,
    ) -> Result<(), Error> {
        for (path, text) in &self.files {
            sandbox.write_file(path, text.as_bytes())?;
        }
        record.outcome = Some(match relay {
            Some(relay) => sandbox.stream(
                &self.program,
                None,
                &mut RelayWriter(relay, OutputStream::Stdout),
                &mut RelayWriter(relay, OutputStream::Stderr),
            )?,
            None => sandbox.stream(&self.program, None, &mut record.stdout, &mut record.stderr)?,
        });
        Ok(())
    }
}

/// Passes output from the run's thread to the response.
struct OutputRelay {
    lines: mpsc::Sender<Line>,
    deadline: Instant,
    decoder: Mutex<OutputDecoder>,
}

/// The program's standard output or error, as a writer.
struct RelayWriter<'a>(&'a OutputRelay, OutputStream);

impl OutputRelay {
    fn send(&self, events: Vec<Event>) -> io::Result<()> {
        for event in events {
            let sending =
                async { timeout_at(self.deadline.into(), self.lines.send(event.into())).await };
            Handle::current()
                .block_on(sending)?
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }

    fn finish(&self, result: Result<Report>) {
        let last = match result {
            Ok(report) => Event::Result(report.into()),
            Err(problem) => Event::Problem(problem.into()),
        };
        _ = self.send(lock(&self.decoder).end_with(last));
    }
}

impl Write for RelayWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(relay, output) = self;
        relay
            .send(lock(&relay.decoder).add(*output, bytes))
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
