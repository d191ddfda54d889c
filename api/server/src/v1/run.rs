//! One program in a sandbox of its own, which ends with the request.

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

use super::App;
use super::events::{self, Event, Line};
use super::input::{Language, Object, Seconds};
use super::joiner::{Joiner, Output};
use crate::admission::Seat;
use crate::report::{Record, Report};
use crate::{Caller, Code, Egress, Kept, Result, Server, lock};

/// Lets the answer leave before the VM's teardown competes with it.
const TEARDOWN_DELAY: Duration = Duration::from_millis(2);
/// How long after the program's timeout a client may still take its output.
const READER_PATIENCE: Duration = Duration::from_secs(30);
const LINES_AHEAD: usize = 8;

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
    #[serde(default)]
    policy: Egress,
}

/// Run a program in a fresh sandbox
#[utoipa::path(post, path = "/v1/run", tag = "run", request_body = RunRequest, responses(
    (status = 200, description = "The result, or on request a stream that ends with it.", content(
        (Report = "application/json"), (Line = "application/x-ndjson"),
    )),
))]
pub async fn run(
    server: App,
    Caller(key): Caller,
    headers: HeaderMap,
    Object(request): Object<RunRequest>,
) -> Result<Response> {
    let usual = server.run_timeout.min(key.profile.settings.max_timeout.0);
    let timeout = request.timeout_seconds.map_or(usual, |time| time.0);
    key.timeout_ms(Some(timeout))?;
    let launch = server
        .launch(
            &key,
            request.template.as_deref(),
            &request.policy,
            Kept::Everything,
        )
        .await?;
    let language = request.language.into();
    let program = (Program::code(language, request.code).args(request.args))
        .input(request.stdin)
        .timeout(timeout);
    let variables = launch.env.into_iter().chain(request.env);
    let leash = Leash::default();
    let job = Job {
        program: variables.fold(program, |program, (name, value)| program.env(name, value)),
        files: request.files,
        hold: leash.0.clone(),
        server: server.0,
    };
    let (builder, seat) = (launch.builder.language(language), launch.seat);

    if events::are_wanted(&headers) {
        let (lines, mut receiver) = mpsc::channel(LINES_AHEAD);
        let relay = Relay {
            lines,
            deadline: Instant::now() + timeout + READER_PATIENCE,
            joiner: Mutex::default(),
        };
        spawn_blocking(move || {
            job.carry_out(builder, seat, Some(&relay), |result| relay.finish(result))
        });
        let lines = stream::poll_fn(move |context| {
            let _held = &leash;
            receiver.poll_recv(context)
        });
        return Ok(events::respond(lines.take_until(key.until_revoked())));
    }
    let (answer, result) = oneshot::channel();
    spawn_blocking(move || job.carry_out(builder, seat, None, |result| _ = answer.send(result)));
    let report = tokio::select! {
        report = result => report.map_err(|_| Code::Internal.because("the run's thread failed"))?,
        () = key.until_revoked() => Err(Code::Unauthorized.because("the key is revoked")),
    };
    Ok(Json(report?).into_response())
}

struct Job {
    program: Program,
    files: BTreeMap<String, String>,
    hold: Arc<Mutex<Hold>>,
    server: Arc<Server>,
}

/// Ends the sandbox if it is dropped early, as it is when the client leaves.
#[derive(Default)]
struct Leash(Arc<Mutex<Hold>>);

#[derive(Default)]
struct Hold {
    sandbox: Option<KillHandle>,
    is_abandoned: bool,
}

impl Drop for Leash {
    fn drop(&mut self) {
        let mut hold = lock(&self.0);
        hold.is_abandoned = true;
        if let Some(sandbox) = hold.sandbox.take() {
            spawn_blocking(move || sandbox.kill());
        }
    }
}

impl Job {
    fn carry_out(
        self,
        builder: SandboxBuilder,
        seat: Seat,
        relay: Option<&Relay>,
        answer: impl FnOnce(Result<Report>),
    ) {
        let requested = Instant::now();
        let sandbox = match builder.start() {
            Ok(sandbox) => sandbox,
            Err(error) => return answer(Err(Code::Internal.because(error))),
        };
        {
            let mut hold = lock(&self.hold);
            if hold.is_abandoned {
                return;
            }
            hold.sandbox = Some(sandbox.kill_handle());
        }
        let mut record = Record::default();
        let ran = self.execute(&sandbox, relay, &mut record);
        lock(&self.hold).sandbox = None;
        let result = match ran {
            Ok(()) => {
                let first_result = *record.first_result.insert(requested.elapsed());
                record.timings = sandbox.timings().ok();
                (record.timings).inspect(|it| self.server.metrics.time_run(*it, first_result));
                Ok(record.report(self.server.clock, None))
            }
            Err(error @ Error::Stopped { .. }) => {
                Ok(record.report(self.server.clock, Some(error.into())))
            }
            Err(error) => Err(error.into()),
        };
        // First, so that the client's next request finds the room.
        drop(seat);
        answer(result);
        thread::sleep(TEARDOWN_DELAY);
    }

    fn execute(
        &self,
        sandbox: &Sandbox,
        relay: Option<&Relay>,
        record: &mut Record,
    ) -> Result<(), Error> {
        for (path, text) in &self.files {
            sandbox.write_file(path, text.as_bytes())?;
        }
        record.outcome = Some(match relay {
            Some(relay) => sandbox.stream(
                &self.program,
                None,
                &mut Sink(relay, Output::Stdout),
                &mut Sink(relay, Output::Stderr),
            )?,
            None => sandbox.stream(&self.program, None, &mut record.stdout, &mut record.stderr)?,
        });
        Ok(())
    }
}

/// Passes output from the run's thread to the response.
struct Relay {
    lines: mpsc::Sender<Line>,
    deadline: Instant,
    joiner: Mutex<Joiner>,
}

struct Sink<'a>(&'a Relay, Output);

impl Relay {
    fn send(&self, events: Vec<Event>) -> io::Result<()> {
        for event in events {
            let sending =
                async { timeout_at(self.deadline.into(), self.lines.send(event.into())).await };
            (Handle::current().block_on(sending)?).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }

    fn finish(&self, result: Result<Report>) {
        let last = match result {
            Ok(report) => Event::Result(report.into()),
            Err(problem) => Event::Problem(problem.document()),
        };
        _ = self.send(lock(&self.joiner).end_with(last));
    }
}

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(relay, output) = self;
        relay
            .send(lock(&relay.joiner).add(*output, bytes))
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
