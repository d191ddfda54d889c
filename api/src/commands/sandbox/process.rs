//! Joins a process in a sandbox to our own standard streams.

use std::collections::BTreeMap;
use std::future::pending;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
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
use tokio::io::AsyncReadExt;
use tokio::select;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::spawn_blocking;

use super::client::{Client, sandbox_path, unintelligible};
use crate::failure::{Failure, Result, output_status, say, signal_status};
use crate::output::Blocking;
use spacelet_server::v1::{Event, Line, Text};

const INPUT_CHUNK: usize = 256 << 10;

#[derive(Args)]
pub struct Surroundings {
    /// The account [default: user]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Set a variable; may be repeated
    #[arg(long, value_name = "K=V", value_parser = variable)]
    env: Vec<(String, String)>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text
        .split_once('=')
        .ok_or("give a name and a value, such as A=1")?;
    Ok((name.into(), value.into()))
}

/// The server kills the process when we leave, so Ctrl-C needs no handling.
pub async fn exec(
    client: &Client,
    id: &str,
    command: Vec<String>,
    surroundings: Surroundings,
) -> Result<u8> {
    let env = BTreeMap::from_iter(surroundings.env);
    let request =
        json!({"command": command, "user": surroundings.user, "env": env, "open_input": true});
    let (process, lines) = start(client, id, request).await?;
    select! {
        status = lines.relay() => status,
        failure = pass_input(client, &process) => Err(failure),
    }
}

pub async fn shell(client: &Client, id: &str, surroundings: Surroundings) -> Result<u8> {
    let failed = |error: io::Error| Failure::ours(format!("cannot use the terminal: {error}"));
    if !io::stdin().is_terminal() {
        return Err(Failure::usage(
            "standard input is no terminal; use `spacelet sandbox exec`",
        ));
    }
    let mut signals = Signals::new([SIGWINCH, SIGTERM, SIGHUP]).map_err(failed)?;
    let (sender, mut heard) = unbounded_channel();
    thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));

    let term = env::var("TERM").map(|term| ("TERM".to_owned(), term));
    let env = BTreeMap::from_iter(term.into_iter().chain(surroundings.env));
    let request = json!({"command": ["bash", "-l"], "user": surroundings.user, "env": env, "terminal": size()});
    let (process, lines) = start(client, id, request).await?;
    let _raw = RawMode::enter().map_err(failed)?;
    let answer_signals = async {
        let mut signal = heard.recv().await;
        while signal == Some(SIGWINCH) {
            _ = client
                .send(
                    Method::POST,
                    &format!("{process}/resize"),
                    size().to_string(),
                )
                .await;
            signal = heard.recv().await;
        }
        signal_status(signal.unwrap_or(SIGTERM))
    };
    select! {
        status = lines.relay() => status,
        failure = pass_input(client, &process) => Err(failure),
        status = answer_signals => Ok(status),
    }
}

/// The process's path in the API, and the rest of its stream.
async fn start(client: &Client, id: &str, request: Value) -> Result<(String, Lines)> {
    let sandbox = sandbox_path(id);
    let body = client
        .send(
            Method::POST,
            &format!("{sandbox}/exec"),
            request.to_string(),
        )
        .await?;
    let mut lines = Lines {
        body,
        unread: Vec::new(),
    };
    match lines.next().await? {
        Event::Started { id } => Ok((format!("{sandbox}/processes/{id}"), lines)),
        _ => Err(unintelligible("it named no process")),
    }
}

/// Returns only if input was lost that the process could have read.
async fn pass_input(client: &Client, process: &str) -> Failure {
    // Reading a terminal from the background would stop us.
    let in_background = tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp());
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; INPUT_CHUNK]);
    loop {
        let count = match in_background {
            true => Ok(0),
            false => stdin.read(&mut buffer).await,
        };
        let count = match count {
            // `nohup` leaves none to be read.
            Err(error) if error.raw_os_error() == Some(libc::EBADF) => 0,
            Err(error) => return Failure::ours(format!("cannot read standard input: {error}")),
            Ok(count) => count,
        };
        let path = format!("{process}/input?close={}", count == 0);
        match client
            .send(Method::POST, &path, buffer[..count].to_vec())
            .await
        {
            Ok(_) if count > 0 => {}
            Err(failure) if failure.status == crate::failure::OUR_FAULT => return failure,
            // The input has ended, or the process takes no more.
            _ => return pending().await,
        }
    }
}

struct Lines {
    body: Incoming,
    unread: Vec<u8>,
}

impl Lines {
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
            let frame = self.body.frame().await.and_then(Result::ok);
            let frame = frame.ok_or_else(|| Failure::ours("the connection to the server broke"))?;
            self.unread
                .extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }

    async fn relay(mut self) -> Result<u8> {
        loop {
            let written = match self.next().await? {
                Event::Stdout(text) => write(io::stdout(), text).await,
                Event::Stderr(text) => write(io::stderr(), text).await,
                Event::Missed => {
                    return Err(Failure::ours("the server dropped some of the output"));
                }
                Event::Ended { ending, denied } => {
                    for it in denied {
                        let verb = if it.unreachable {
                            "could not reach"
                        } else {
                            "denied"
                        };
                        say(format_args!("{verb} {}: {}", it.destination, it.reason));
                    }
                    return Ok(ending.exit_code);
                }
                Event::Problem(problem) => return Err(Failure::ours(problem.detail)),
                _ => Ok(()),
            };
            if let Err(error) = written {
                return output_status(&error);
            }
        }
    }
}

async fn write(output: impl AsFd + Send + 'static, piece: Text) -> io::Result<()> {
    let bytes = match piece.base64 {
        Some(exact) => BASE64_STANDARD.decode(exact).map_err(io::Error::other)?,
        None => piece.text.into_bytes(),
    };
    spawn_blocking(move || Blocking(output).write_all(&bytes)).await?
}

fn size() -> Value {
    let size = tcgetwinsize(io::stdin())
        .ok()
        .filter(|size| size.ws_col > 0);
    let (columns, rows) = size.map_or((80, 24), |size| (size.ws_col, size.ws_row));
    json!({"columns": columns, "rows": rows})
}

/// Holds the terminal's earlier settings.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let earlier = tcgetattr(io::stdin())?;
        let mut raw = earlier.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(earlier))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
