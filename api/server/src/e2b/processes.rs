//! The service `process.Process`: commands and terminals.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spacelet_vmm::{Async, Command, Events, Process, ProcessEvent, ProcessInfo, Status};
use tokio::time::{Instant, timeout_at};

use super::connect::{self, RequestStream, ResponseStream, SingleMessage, StreamTiming};
use super::error::{E2bError, ErrorCode, Result};
use super::extract::JsonBody;
use super::files::expand_home;
use super::guest::Guest;
use crate::Code;
use crate::http::extract::ServerState;

const MISSED_OUTPUT_NOTICE: &str =
    "[spacelet: output is missing here, since too much came while nothing was connected]";
/// Lets the client learn of its timeout before the guest kills the command.
const GUEST_DEADLINE_MARGIN: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    process: Selector,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    process: Selector,
    pty: Option<Terminal>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    process: Selector,
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    process: Selector,
    signal: Signal,
}

#[derive(Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
}

/// Stored in the guest as the process's label, so that the sandbox's copies have it too.
#[derive(Default, Deserialize, Serialize)]
struct Label {
    tag: Option<String>,
    terminal: bool,
}

impl Label {
    fn of(info: &ProcessInfo) -> Self {
        let text = info.label.as_deref().unwrap_or_default();
        serde_json::from_str(text).unwrap_or_else(|_| Self {
            tag: info.label.clone(),
            terminal: false,
        })
    }
}

pub async fn start(
    guest: Guest,
    timing: StreamTiming,
    SingleMessage(start): SingleMessage<Start>,
) -> Result<Response> {
    let config = start.process;
    let terminal = start.pty.is_some();
    let mut command = Command::new(config.cmd)
        .args(config.args)
        .user(&guest.user)
        .folder(expand_home(&config.cwd.unwrap_or_default()))
        .label(
            json!(Label {
                tag: start.tag,
                terminal
            })
            .to_string(),
        );
    for (name, value) in guest.variables().into_iter().chain(config.envs) {
        command = command.env(name, value);
    }
    if let Some(Terminal { size }) = start.pty {
        command = command.terminal(size.cols, size.rows);
    } else if start.stdin.unwrap_or(true) {
        command = command.open_input();
    }
    let (process, events) = guest.spawn(&command).await.map_err(|error| {
        let error = E2bError::from(error);
        match error.code {
            ErrorCode::Native(Code::NotFound | Code::Forbidden) => E2bError::invalid(error.message),
            _ => error,
        }
    })?;

    let (responses, response) = ResponseStream::open(timing);
    tokio::spawn(async move {
        let (outcome, ()) = tokio::join!(
            relay(&responses, process.pid(), terminal, events),
            pass_deadline_to_guest(timing.deadline, &process)
        );
        drop(guest);
        let deadline = timing.deadline.filter(|_| outcome.is_err());
        tokio::join!(responses.close(outcome), kill_at(deadline, &process));
    });
    Ok(response)
}

/// The guest's own timer survives a pause or a fork. Setting it fails if the command has ended.
async fn pass_deadline_to_guest(deadline: Option<Instant>, process: &Process<Async>) {
    if let Some(deadline) = deadline {
        let left = deadline.saturating_duration_since(Instant::now());
        _ = process.kill_after(left + GUEST_DEADLINE_MARGIN).await;
    }
}

async fn kill_at(deadline: Option<Instant>, process: &Process<Async>) {
    if let Some(deadline) = deadline
        && timeout_at(deadline, process.wait()).await.is_err()
        && let Ok(None) = process.status().await
    {
        _ = process.kill().await;
    }
}

pub async fn connect(
    guest: Guest,
    timing: StreamTiming,
    SingleMessage(to): SingleMessage<Target>,
) -> Result<Response> {
    let (process, label) = find(&guest, &to.process).await?;
    let events = process.events(0).await?;
    let (responses, response) = ResponseStream::open(timing);
    tokio::spawn(async move {
        let outcome = relay(&responses, process.pid(), label.terminal, events).await;
        drop(guest);
        responses.close(outcome).await;
    });
    Ok(response)
}

async fn relay(
    responses: &ResponseStream,
    pid: u32,
    terminal: bool,
    mut events: Events<ProcessEvent, Async>,
) -> Result<()> {
    let data = |stream: &str, bytes| json!({"data": {stream: BASE64_STANDARD.encode(bytes)}});
    let work = async {
        responses
            .send(json!({"event": {"start": {"pid": pid}}}))
            .await;
        while let Some(event) = events.receive().await? {
            let event = match event {
                ProcessEvent::Stdout(bytes) if terminal => data("pty", bytes),
                ProcessEvent::Stdout(bytes) => data("stdout", bytes),
                ProcessEvent::Stderr(bytes) => data("stderr", bytes),
                ProcessEvent::Missed if terminal => {
                    data("pty", format!("{MISSED_OUTPUT_NOTICE}\r\n").into())
                }
                ProcessEvent::Missed => data("stderr", format!("{MISSED_OUTPUT_NOTICE}\n").into()),
                ProcessEvent::Ended(status) => json!({"end": end(status)}),
                _ => continue,
            };
            responses.send(json!({"event": event})).await;
        }
        Ok(())
    };
    let keepalive = json!({"event": {"keepalive": {}}});
    responses.run(keepalive, work).await
}

fn end(status: Status) -> Value {
    let (code, text) = match status {
        Status::Exited(code) => (i32::from(code), format!("exit status {code}")),
        Status::Signaled(15) => (-1, "signal: terminated".into()),
        Status::Signaled(signal) if signal != 9 => (-1, format!("signal: {signal}")),
        Status::OutOfMemory => (-1, "signal: killed, as memory ran out".into()),
        _ => (-1, "signal: killed".into()),
    };
    let error = match code {
        0 => None,
        _ => Some(&text),
    };
    json!({"exitCode": code, "exited": code >= 0, "status": text, "error": error})
}

pub async fn list(guest: Guest) -> Result<Json<Value>> {
    let processes = guest.processes().await?;
    let processes = processes.iter().map(|info| {
        let args = Vec::from_iter(info.args.iter().map(|arg| arg.to_string_lossy()));
        let envs = info
            .env
            .iter()
            .map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy()));
        json!({
            "pid": info.pid,
            "tag": Label::of(info).tag,
            "config": {
                "cmd": info.program.to_string_lossy(),
                "args": args,
                "envs": BTreeMap::from_iter(envs),
                "cwd": info.folder.to_string_lossy(),
            },
        })
    });
    Ok(Json(json!({"processes": Vec::from_iter(processes)})))
}

pub async fn update(guest: Guest, JsonBody(update): JsonBody<Update>) -> Result<Json<Value>> {
    let (process, _) = find(&guest, &update.process).await?;
    if let Some(Terminal { size }) = update.pty {
        process.resize(size.cols, size.rows).await?;
    }
    Ok(Json(json!({})))
}

pub async fn send_input(guest: Guest, JsonBody(sent): JsonBody<SendInput>) -> Result<Json<Value>> {
    write(&find(&guest, &sent.process).await?.0, sent.input).await?;
    Ok(Json(json!({})))
}

pub async fn stream_input(server: ServerState, guest: Guest, body: Body) -> Result<Response> {
    let mut incoming = RequestStream::new(body, server.config.limits.body.0);
    let mut chosen = None;
    while let Some(event) = incoming.next().await? {
        match (event, &chosen) {
            (InputEvent::Start { process }, _) => chosen = Some(find(&guest, &process).await?.0),
            (InputEvent::Data { input }, Some(process)) => write(process, input).await?,
            (InputEvent::Data { .. }, None) => {
                return Err(E2bError::invalid("the stream must first name its process"));
            }
            (InputEvent::Keepalive {}, _) => {}
        }
    }
    Ok(connect::single_response(&json!({})))
}

async fn write(process: &Process<Async>, input: Input) -> Result<()> {
    let (Input::Stdin(text) | Input::Pty(text)) = input;
    let invalid = |error| E2bError::invalid(format_args!("the input is not base64: {error}"));
    let bytes = BASE64_STANDARD.decode(text).map_err(invalid)?;
    Ok(process.write(&bytes).await?)
}

pub async fn send_signal(
    guest: Guest,
    JsonBody(sent): JsonBody<SendSignal>,
) -> Result<Json<Value>> {
    let (process, _) = find(&guest, &sent.process).await?;
    match sent.signal {
        Signal::Terminate => process.signal(libc::SIGTERM).await?,
        Signal::Kill => process.kill().await?,
    }
    Ok(Json(json!({})))
}

pub async fn close_stdin(guest: Guest, JsonBody(target): JsonBody<Target>) -> Result<Json<Value>> {
    let (process, _) = find(&guest, &target.process).await?;
    process.close_input().await?;
    Ok(Json(json!({})))
}

async fn find(guest: &Guest, selector: &Selector) -> Result<(Process<Async>, Label)> {
    let processes = guest.processes().await?;
    let found = processes.iter().find(|info| match selector {
        Selector::Pid(pid) => info.pid == *pid,
        Selector::Tag(tag) => Label::of(info).tag.as_ref() == Some(tag),
    });
    let Some(info) = found else {
        return Err(E2bError::new(
            Code::NotFound,
            format!("no running process has {selector:?}"),
        ));
    };
    Ok((guest.process(info.id).await?, Label::of(info)))
}
