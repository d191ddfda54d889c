//! Processes and terminals.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use spacelet_vmm::{self as vmm, Command};
use utoipa::{IntoParams, ToSchema};

use super::events::{Event, Line};
use super::extract::{JsonBody, PathId, QueryParams, RunningSandbox, Seconds};
use super::files::Binary;
use super::kill_on_drop::KillOnDrop;
use super::paging::{Page, Paging};
use super::streams::{self, FollowParams};
use crate::core::Lease;
use crate::http::extract::{ServerState, read_body};
use crate::problem::check_range;
use crate::report::{Denial, Ending, Streams};
use crate::{Code, Result};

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
    pub ending: Ending,
    #[serde(flatten)]
    pub streams: Streams,
    pub denied: Vec<Denial>,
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
pub struct InputParams {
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
        let (program, args) = self
            .command
            .split_first()
            .ok_or_else(|| Code::Invalid.because("the command is empty"))?;
        let mut command = lease.command(program, self.env).args(args);
        if let Some(user) = self.user {
            command = command.user(user);
        }
        if let Some(folder) = self.folder {
            command = command.folder(folder);
        }
        if let Some(label) = self.label {
            command = command.label(label);
        }
        if let Some(Seconds(timeout)) = self.timeout_seconds {
            command = command.timeout(timeout);
        }
        if let Some(size) = self.terminal {
            command = command.terminal(size.columns, size.rows);
        }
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
    RunningSandbox(lease): RunningSandbox,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ProcessRequest>,
) -> Result<Response> {
    let (mut kill_on_drop, process, events) =
        KillOnDrop::spawn(&lease, &request.command(&lease)?).await?;
    if streams::is_requested(&headers) {
        let lines = streams::follow(lease, events).inspect(move |line| {
            if matches!(line.event, Event::Ended { .. }) {
                kill_on_drop.release();
            }
        });
        return Ok(streams::respond_started(process.id(), lines));
    }
    let output = events.output().await?;
    kill_on_drop.release();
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
    RunningSandbox(lease): RunningSandbox,
    JsonBody(request): JsonBody<ProcessRequest>,
) -> Result<(StatusCode, Json<Process>)> {
    let (process, _) = lease.spawn(&request.command(&lease)?).await?;
    Ok((
        StatusCode::CREATED,
        Json(Process {
            id: process.id(),
            pid: process.pid(),
            ended: None,
        }),
    ))
}

/// List the running processes, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes", tag = "processes", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<ProcessInfo>)))]
pub async fn list_processes(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<ProcessInfo>>> {
    let describe = |info: vmm::ProcessInfo| ProcessInfo {
        id: info.id,
        pid: info.pid,
        command: Vec::from_iter(
            [info.program]
                .iter()
                .chain(&info.args)
                .map(|word| word.to_string_lossy().into()),
        ),
        user: info.user,
        folder: info.folder.to_string_lossy().into(),
        label: info.label,
    };
    paging.page(
        lease
            .processes()
            .await?
            .into_iter()
            .map(|info| (info.id, info)),
        describe,
    )
}

/// Tell whether a process has ended, and how
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes/{process}", tag = "processes",
    responses((status = 200, description = "The process.", body = Process)))]
pub async fn get_process(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
) -> Result<Json<Process>> {
    let process = lease.process(id).await?;
    Ok(Json(Process {
        id,
        pid: process.pid(),
        ended: process.status().await?.map(Into::into),
    }))
}

/// Kill a process and all that it started
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/processes/{process}", tag = "processes",
    responses((status = 204, description = "They have ended.")))]
pub async fn kill_process(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
) -> Result<StatusCode> {
    lease.process(id).await?.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Follow a process's output, up to its end
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes/{process}/events", tag = "processes", params(FollowParams),
    responses((status = 200, description = "A stream.", body = Line, content_type = "application/x-ndjson")))]
pub async fn follow_process(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
    QueryParams(from): QueryParams<FollowParams>,
) -> Result<Response> {
    let events = lease.process(id).await?.events(from.position).await?;
    Ok(streams::respond(streams::follow(lease, events)))
}

/// Write to a process's input or terminal
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/input", tag = "processes", params(InputParams),
    request_body(content = Option<Binary>, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is written.")))]
pub async fn write_input(
    server: ServerState,
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
    QueryParams(params): QueryParams<InputParams>,
    body: Body,
) -> Result<StatusCode> {
    let bytes = read_body(&server, body).await?;
    let process = lease.process(id).await?;
    process.write(&bytes).await?;
    if params.close {
        process.close_input().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Send a signal to a process's group
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/signal", tag = "processes", request_body = SignalRequest,
    responses((status = 204, description = "It is sent.")))]
pub async fn signal_process(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
    JsonBody(request): JsonBody<SignalRequest>,
) -> Result<StatusCode> {
    check_range("the signal", request.signal, 1..=64)?;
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
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
    JsonBody(size): JsonBody<TerminalSize>,
) -> Result<StatusCode> {
    lease
        .process(id)
        .await?
        .resize(size.columns, size.rows)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
