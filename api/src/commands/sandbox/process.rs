//! Joins a process in a sandbox to this process's standard streams.

use std::collections::BTreeMap;
use std::future::pending;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Duration;
use std::{env, thread};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::Args;
use http_body_util::BodyExt;
use hyper::Method;
use hyper::body::Incoming;
use rustix::process::getpgrp;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use spacelet_emulator::BlockingWriter;
use spacelet_server::report::{
    Denial, EXIT_INTERNAL, Ending, RunStatus, Streams, signal_exit_code,
};
use spacelet_server::units;
use spacelet_server::v1::{Event, ExecResult, Line, Text};
use tokio::io::AsyncReadExt;
use tokio::select;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::spawn_blocking;

use super::client::{Client, PARSE_RESPONSE, sandbox_path};
use super::output::Format;
use crate::console::say;
use crate::failure::{Context, Failure, Result, output_error_status};

const INPUT_CHUNK_BYTES: usize = 256 << 10;
/// How much of each output `--json` holds.
const MAX_JSON_OUTPUT_BYTES: usize = 16 << 20;

#[derive(Args)]
pub struct ProcessOptions {
    /// The account [default: user]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Set a variable; may be repeated
    #[arg(long, value_name = "K=V", value_parser = parse_assignment)]
    env: Vec<(String, String)>,
    /// Start in this folder of the sandbox [default: the account's home]
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
}

#[derive(Args)]
pub struct ExecOptions {
    #[command(flatten)]
    process: ProcessOptions,
    /// Kill the command and all that it started after this long
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
}

pub fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("give a name and a value, such as A=1")
}

/// The server kills the process when the connection closes, so Ctrl-C needs no handling.
pub async fn exec(
    client: &Client,
    id: &str,
    command: Vec<String>,
    options: ExecOptions,
    format: Format,
) -> Result<u8> {
    let ProcessOptions { user, env, workdir } = options.process;
    let request = json!({
        "command": command,
        "user": user,
        "env": BTreeMap::from_iter(env),
        "folder": workdir,
        "timeout_seconds": options.timeout.map(|time| time.as_secs_f64()),
        "open_input": true,
    });
    let (process, events) = start(client, id, request).await?;
    let finish = async {
        if format == Format::Text {
            return events.relay().await;
        }
        let result = events.collect().await?;
        format.print(&result, "").map(|()| result.ending.exit_code)
    };
    select! {
        status = finish => status,
        failure = forward_input(client, &process) => Err(failure),
    }
}

pub async fn shell(client: &Client, id: &str, options: ProcessOptions) -> Result<u8> {
    if !io::stdin().is_terminal() {
        return Err(Failure::usage(
            "standard input is no terminal; use `spacelet sandbox exec`",
        ));
    }
    let mut signals = Signals::new([SIGWINCH, SIGTERM, SIGHUP]).context("use the terminal")?;
    let (sender, mut received_signals) = unbounded_channel();
    thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));

    let term = env::var("TERM").map(|term| ("TERM".to_owned(), term));
    let env = BTreeMap::from_iter(term.into_iter().chain(options.env));
    let request = json!({"command": ["bash", "-l"], "user": options.user, "env": env, "folder": options.workdir, "terminal": terminal_size()});
    let (process, events) = start(client, id, request).await?;
    let _raw = RawModeGuard::enter().context("use the terminal")?;
    let handle_signals = async {
        loop {
            let signal = received_signals.recv().await.unwrap_or(SIGTERM);
            if signal != SIGWINCH {
                return signal_exit_code(signal);
            }
            _ = client
                .send(
                    Method::POST,
                    &format!("{process}/resize"),
                    terminal_size().to_string(),
                )
                .await;
        }
    };
    select! {
        status = events.relay() => status,
        failure = forward_input(client, &process) => Err(failure),
        status = handle_signals => Ok(status),
    }
}

/// Starts a process. Returns its path in the API, and the rest of its events.
async fn start(client: &Client, id: &str, request: Value) -> Result<(String, EventStream)> {
    let sandbox = sandbox_path(id);
    let mut events = EventStream {
        body: client
            .send(
                Method::POST,
                &format!("{sandbox}/exec"),
                request.to_string(),
            )
            .await?,
        unread: Vec::new(),
    };
    match events.next().await? {
        Event::Started { id } => Ok((format!("{sandbox}/processes/{id}"), events)),
        _ => Err("it named no process").context(PARSE_RESPONSE),
    }
}

/// Sends standard input to the process. Returns only if input was lost that the process could have read.
async fn forward_input(client: &Client, process: &str) -> Failure {
    // Reading a terminal from the background would stop this process.
    let in_background = tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp());
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; INPUT_CHUNK_BYTES];
    loop {
        let read = if in_background {
            Ok(0)
        } else {
            stdin.read(&mut buffer).await
        };
        let count = match read {
            // Under `nohup` there is no input.
            Err(error) if error.raw_os_error() == Some(libc::EBADF) => 0,
            Err(error) => return Failure::internal(format!("cannot read standard input: {error}")),
            Ok(count) => count,
        };
        let path = format!("{process}/input?close={}", count == 0);
        match client
            .send(Method::POST, &path, buffer[..count].to_vec())
            .await
        {
            Ok(_) if count > 0 => {}
            Err(failure) if failure.status == EXIT_INTERNAL => return failure,
            // The input has ended, or the process takes no more.
            _ => return pending().await,
        }
    }
}

enum Output {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Ended(Ending, Vec<Denial>),
}

struct EventStream {
    body: Incoming,
    unread: Vec<u8>,
}

impl EventStream {
    /// Skips the kinds of event that a later server may add.
    async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line = Vec::from_iter(self.unread.drain(..=end));
                match serde_json::from_slice::<Line>(&line) {
                    Ok(line) => return Ok(line.event),
                    Err(_) => continue,
                }
            }
            let frame = self
                .body
                .frame()
                .await
                .and_then(Result::ok)
                .ok_or_else(|| Failure::internal("the connection to the server broke"))?;
            self.unread
                .extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }

    async fn next_output(&mut self) -> Result<Output> {
        loop {
            return match self.next().await? {
                Event::Stdout(text) => decode(text).map(Output::Stdout),
                Event::Stderr(text) => decode(text).map(Output::Stderr),
                Event::Ended { ending, denied } => Ok(Output::Ended(ending, denied)),
                Event::Missed => Err(Failure::internal("the server dropped some of the output")),
                Event::Problem(problem) => Err(Failure::internal(problem.detail)),
                _ => continue,
            };
        }
    }

    async fn relay(mut self) -> Result<u8> {
        loop {
            let written = match self.next_output().await? {
                Output::Stdout(bytes) => write_output(io::stdout(), bytes).await,
                Output::Stderr(bytes) => write_output(io::stderr(), bytes).await,
                Output::Ended(ending, denied) => {
                    explain_ending(ending, &denied);
                    return Ok(ending.exit_code);
                }
            };
            if let Err(error) = written {
                return output_error_status(error);
            }
        }
    }

    async fn collect(mut self) -> Result<ExecResult> {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let mut truncated = false;
        loop {
            let (kept, bytes) = match self.next_output().await? {
                Output::Stdout(bytes) => (&mut stdout, bytes),
                Output::Stderr(bytes) => (&mut stderr, bytes),
                Output::Ended(ending, denied) => {
                    return Ok(ExecResult {
                        ending,
                        streams: Streams::new(&stdout, &stderr, truncated),
                        denied,
                    });
                }
            };
            kept.extend(bytes);
            truncated |= kept.len() > MAX_JSON_OUTPUT_BYTES;
            kept.truncate(MAX_JSON_OUTPUT_BYTES);
        }
    }
}

fn explain_ending(ending: Ending, denied: &[Denial]) {
    for denial in denied {
        let verb = if denial.unreachable {
            "could not reach"
        } else {
            "denied"
        };
        say(format_args!(
            "{verb} {}: {}",
            denial.destination, denial.reason
        ));
    }
    if let RunStatus::TimedOut = ending.status {
        say("the command was killed at its --timeout");
    }
}

fn decode(piece: Text) -> Result<Vec<u8>> {
    match piece.base64 {
        Some(exact) => BASE64_STANDARD.decode(exact).context(PARSE_RESPONSE),
        None => Ok(piece.text.into_bytes()),
    }
}

async fn write_output(output: impl AsFd + Send + 'static, bytes: Vec<u8>) -> io::Result<()> {
    spawn_blocking(move || BlockingWriter(output).write_all(&bytes)).await?
}

fn terminal_size() -> Value {
    let size = tcgetwinsize(io::stdin())
        .ok()
        .filter(|size| size.ws_col > 0);
    let (columns, rows) = size.map_or((80, 24), |size| (size.ws_col, size.ws_row));
    json!({"columns": columns, "rows": rows})
}

/// Restores the terminal's earlier settings when it is dropped.
struct RawModeGuard(Termios);

impl RawModeGuard {
    fn enter() -> io::Result<Self> {
        let earlier = tcgetattr(io::stdin())?;
        let mut raw = earlier.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(earlier))
    }
}

impl Drop for RawModeGuard {
    fn drop(&mut self) {
        _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
