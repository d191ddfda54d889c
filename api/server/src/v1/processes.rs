//! Processes and terminals.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use spacelet_vmm::{self as vmm, Command};
use utoipa::{IntoParams, ToSchema};

use super::events::{self, Event, Following, Line};
use super::files::Binary;
use super::input::{Id, Object, Options, Running, Seconds, Whole};
use super::leash::Leash;
use super::paging::{Page, Paging};
use crate::report::{Denial, Ending, Streams};
use crate::{Code, Lease, Result};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProcessRequest {
    /// The program and its arguments, such as `["bash", "-c", "ls | wc -l"]`.
    #[schema(min_items = 1)]
    command: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// The default is `user`.
    user: Option<String>,
    /// The default is that account's home.
    folder: Option<String>,
    /// Kills it and all that it started after this long.
    timeout_seconds: Option<Seconds>,
    /// Keeps standard input open for writing.
    #[serde(default)]
    open_input: bool,
    /// Gives it a terminal in place of pipes.
    terminal: Option<TerminalSize>,
    /// A note by which to know it in the list.
    label: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    #[schema(maximum = 65535)]
    columns: u16,
    #[schema(maximum = 65535)]
    rows: u16,
}

#[derive(Serialize, ToSchema)]
pub struct ExecResult {
    #[serde(flatten)]
    ending: Ending,
    #[serde(flatten)]
    streams: Streams,
    denied: Vec<Denial>,
}

#[derive(Serialize, ToSchema)]
pub struct Process {
    id: u64,
    /// Its number in the guest.
    pid: u32,
    /// Null while it runs.
    ended: Option<Ending>,
}

#[derive(Serialize, ToSchema)]
pub struct ProcessInfo {
    id: u64,
    pid: u32,
    command: Vec<String>,
    user: String,
    folder: String,
    label: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Closing {
    /// Closes the input afterwards. On a terminal this types Ctrl-D.
    #[serde(default)]
    close: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    #[schema(minimum = 1, maximum = 64)]
    signal: u8,
}

impl ProcessRequest {
    fn command(self, lease: &Lease) -> Result<Command> {
        let (program, args) = (self.command.split_first())
            .ok_or_else(|| Code::Invalid.because("the command is empty"))?;
        let mut command = lease.command(program).args(args);
        command = (self.env.iter()).fold(command, |it, (name, value)| it.env(name, value));
        command = self.user.into_iter().fold(command, Command::user);
        command = self.folder.into_iter().fold(command, Command::folder);
        command = self.label.into_iter().fold(command, Command::label);
        command = (self.timeout_seconds.iter()).fold(command, |it, time| it.timeout(time.0));
        command =
            (self.terminal.iter()).fold(command, |it, size| it.terminal(size.columns, size.rows));
        Ok(if self.open_input {
            command.open_input()
        } else {
            command
        })
    }
}

/// Run a process to its end
///
/// It is killed if the client leaves first.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/exec", tag = "processes", request_body = ProcessRequest, responses(
    (status = 200, description = "Up to 16 MiB of each output, or on request a stream.", content(
        (ExecResult = "application/json"), (Line = "application/x-ndjson"),
    )),
))]
pub async fn exec(
    Running(lease): Running,
    headers: HeaderMap,
    Object(request): Object<ProcessRequest>,
) -> Result<Response> {
    let (mut leash, process, journal) = Leash::spawn(&lease, &request.command(&lease)?).await?;
    if events::are_wanted(&headers) {
        let id = process.id();
        let lines = events::follow(lease, journal).inspect(move |line| {
            if matches!(line.event, Event::Ended { .. }) {
                leash.release();
            }
        });
        return Ok(events::respond(
            stream::iter([Event::Started { id }.into()]).chain(lines),
        ));
    }
    let output = journal.output().await?;
    leash.release();
    let result = ExecResult {
        ending: output.status.into(),
        streams: Streams::new(&output.stdout, &output.stderr, output.truncated),
        denied: Denial::list(lease.take_denials()),
    };
    Ok(Json(result).into_response())
}

/// Start a process that outlasts the request
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes", tag = "processes", request_body = ProcessRequest,
    responses((status = 201, description = "It has started.", body = Process)))]
pub async fn start_process(
    Running(lease): Running,
    Object(request): Object<ProcessRequest>,
) -> Result<(StatusCode, Json<Process>)> {
    let (process, _) = lease.spawn(&request.command(&lease)?).await?;
    let (id, pid, ended) = (process.id(), process.pid(), None);
    Ok((StatusCode::CREATED, Json(Process { id, pid, ended })))
}

/// List the running processes, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes", tag = "processes", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<ProcessInfo>)))]
pub async fn list_processes(
    Running(lease): Running,
    Options(paging): Options<Paging>,
) -> Result<Json<Page<ProcessInfo>>> {
    let show = |it: vmm::ProcessInfo| ProcessInfo {
        id: it.id,
        pid: it.pid,
        command: Vec::from_iter(
            [it.program]
                .iter()
                .chain(&it.args)
                .map(|word| word.to_string_lossy().into()),
        ),
        user: it.user,
        folder: it.folder.to_string_lossy().into(),
        label: it.label,
    };
    paging.page(
        lease.processes().await?.into_iter().map(|it| (it.id, it)),
        show,
    )
}

/// Tell whether a process has ended, and how
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes/{process}", tag = "processes",
    responses((status = 200, description = "The process.", body = Process)))]
pub async fn get_process(Running(lease): Running, Id(id): Id<u64>) -> Result<Json<Process>> {
    let process = lease.process(id).await?;
    let (pid, ended) = (process.pid(), process.status().await?.map(Into::into));
    Ok(Json(Process { id, pid, ended }))
}

/// Kill a process and all that it started
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/processes/{process}", tag = "processes",
    responses((status = 204, description = "They have ended.")))]
pub async fn kill_process(Running(lease): Running, Id(id): Id<u64>) -> Result<StatusCode> {
    lease.process(id).await?.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Follow a process's output, up to its end
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes/{process}/events", tag = "processes", params(Following),
    responses((status = 200, description = "A stream.", body = Line, content_type = "application/x-ndjson")))]
pub async fn follow_process(
    Running(lease): Running,
    Id(id): Id<u64>,
    Options(from): Options<Following>,
) -> Result<Response> {
    let journal = lease.process(id).await?.events(from.position).await?;
    Ok(events::respond(events::follow(lease, journal)))
}

/// Write to a process's input or terminal
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/input", tag = "processes", params(Closing),
    request_body(content = Option<Binary>, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is written.")))]
pub async fn write_input(
    Running(lease): Running,
    Id(id): Id<u64>,
    Options(closing): Options<Closing>,
    Whole(bytes): Whole,
) -> Result<StatusCode> {
    let process = lease.process(id).await?;
    process.write(&bytes).await?;
    if closing.close {
        process.close_input().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Send a signal to a process's group
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/signal", tag = "processes", request_body = SignalRequest,
    responses((status = 204, description = "It is sent.")))]
pub async fn signal_process(
    Running(lease): Running,
    Id(id): Id<u64>,
    Object(request): Object<SignalRequest>,
) -> Result<StatusCode> {
    if !(1..=64).contains(&request.signal) {
        return Err(Code::Invalid.because("the signal must be from 1 to 64"));
    }
    lease
        .process(id)
        .await?
        .signal(request.signal.into())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a process's terminal
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/resize", tag = "processes", request_body = TerminalSize,
    responses((status = 204, description = "It has the new size.")))]
pub async fn resize_terminal(
    Running(lease): Running,
    Id(id): Id<u64>,
    Object(size): Object<TerminalSize>,
) -> Result<StatusCode> {
    lease
        .process(id)
        .await?
        .resize(size.columns, size.rows)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
