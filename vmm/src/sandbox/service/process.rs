//! Processes that run side by side, and outlast the call that starts them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use spacelet_error::Result;
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::service::{JournalEntry, ObjectKind, Request, Response, TerminalSize};

use super::bundle::BundleReader;
use super::client::{Client, receive_handle, receive_list};
use super::command::{Command, from_bytes, millis};
use super::events::{Events, append_capped};
use crate::sandbox::handle::Sandbox;
use crate::sandbox::mode::{Blocking, Mode};
use crate::sandbox::program::Status;

/// A handle on a process in a sandbox. Dropping it leaves the process running.
#[derive(Debug, Clone)]
pub struct Process<M: Mode = Blocking> {
    client: Client<M>,
    id: u64,
    pid: u32,
}

/// Something that a process did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProcessEvent {
    /// It wrote to standard output, or to its terminal.
    Stdout(Vec<u8>),
    /// It wrote to standard error.
    Stderr(Vec<u8>),
    /// Output is missing here, since the journal overflowed while nothing followed it.
    Missed,
    /// It ended. This is the last event.
    Ended(Status),
}

/// A finished process, with up to 16 MiB of each output stream.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// How it ended.
    pub status: Status,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
    /// Whether output is missing.
    pub truncated: bool,
}

/// A running process, and how it was started.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its [id](Process::id).
    pub id: u64,
    /// Its pid in the guest.
    pub pid: u32,
    /// The program.
    pub program: OsString,
    /// The arguments.
    pub args: Vec<OsString>,
    /// The variables that were set for it.
    pub env: Vec<(OsString, OsString)>,
    /// The account.
    pub user: String,
    /// The folder in which it started.
    pub folder: PathBuf,
    /// Its [label](Command::label).
    pub label: Option<String>,
}

impl<M: Mode> Sandbox<M> {
    /// Starts a process, and follows it from its first byte of output. Drop the events if you
    /// won't read them.
    ///
    /// What it leaves running in the background goes on, with its output dropped, until it is
    /// [killed](Process::kill) or reaches its deadline. A sandbox holds up to 256 at a time.
    pub fn spawn(
        &self,
        command: &Command,
    ) -> M::Result<'static, (Process<M>, Events<ProcessEvent, M>)> {
        M::drive(self.start_process(command))
    }

    /// Runs a process to its end, and collects its output.
    pub fn execute(&self, command: &Command) -> M::Result<'static, ProcessOutput> {
        let started = self.start_process(command);
        M::drive(async { collect(started.await?.1).await })
    }

    /// Finds a process by its [id](Process::id), if it runs or is among the last 1024 to end.
    pub fn process(&self, id: u64) -> M::Result<'static, Process<M>> {
        self.client().call_for_handle(
            Ok(Request::Find(ObjectKind::Process, id)),
            move |client, _, pid| Process { client, id, pid },
        )
    }

    /// The processes that were [spawned](Self::spawn) and still run, oldest first.
    pub fn processes(&self) -> M::Result<'static, Vec<ProcessInfo>> {
        self.client()
            .call(Ok(Request::List(ObjectKind::Process)), |call| {
                receive_list(call, ProcessInfo::from_response)
            })
    }

    fn start_process(
        &self,
        command: &Command,
    ) -> impl Future<Output = Result<(Process<M>, Events<ProcessEvent, M>)>> + use<M> {
        let timeout_millis = command.0.timeout_millis;
        let call = self.client().open(command.request().map(Request::Spawn));
        async move {
            let call = call.await?;
            let process =
                receive_handle(&call, |client, id, pid| Process { client, id, pid }).await?;
            Ok((process, Events::new(call, 0, decode, timeout_millis).await?))
        }
    }
}

impl<M: Mode> Process<M> {
    /// Its id in this sandbox, which is not reused until a rewind, and is valid in the sandbox's copies too.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its pid in the guest, which is also the id of its group and its session.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Follows it from a [position](Events::position), or with 0 from its start.
    pub fn events(&self, position: u64) -> M::Result<'_, Events<ProcessEvent, M>> {
        Events::follow(&self.client, self.id, position, decode)
    }

    /// Writes to its [input](Command::open_input) or its terminal, waiting while that is full.
    pub fn write<'a>(&'a self, bytes: &'a [u8]) -> M::Result<'a, ()> {
        M::drive(async move {
            let mut requests = bytes
                .chunks(MAX_CHUNK)
                .map(|chunk| Request::Input(self.id, chunk.to_vec().into()));
            let Some(first) = requests.next() else {
                return Ok(());
            };
            let mut call = self.client.open(Ok(first)).await?;
            call.timeouts.per_message = None;
            for request in requests {
                call.receive_done().await?;
                call.send(&request).await?;
            }
            call.receive_done().await
        })
    }

    /// Closes its input. On a terminal this types Ctrl-D.
    pub fn close_input(&self) -> M::Result<'_, ()> {
        self.client.perform(Request::CloseInput(self.id))
    }

    /// Resizes its terminal.
    pub fn resize(&self, columns: u16, rows: u16) -> M::Result<'_, ()> {
        self.client
            .perform(Request::Resize(self.id, TerminalSize { columns, rows }))
    }

    /// Sends a signal to its process group.
    pub fn signal(&self, signal: i32) -> M::Result<'_, ()> {
        self.client.perform(Request::Signal(self.id, signal))
    }

    /// Kills it and all that it started, and waits until they are gone. It may have ended already.
    pub fn kill(&self) -> M::Result<'_, ()> {
        self.client.perform(Request::Stop(self.id))
    }

    /// Has the guest kill it and all that it started, if it still runs after `timeout`. Unlike
    /// [`Command::timeout`], this spares what it leaves in the background if it ends in time.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn kill_after(&self, timeout: Duration) -> M::Result<'_, ()> {
        self.client
            .perform(Request::KillAfter(self.id, millis(timeout)))
    }

    /// How it ended, or `None` while it runs.
    pub fn status(&self) -> M::Result<'_, Option<Status>> {
        self.client.call(
            Ok(Request::LastEntry {
                id: self.id,
                wait: false,
            }),
            |call| async move {
                call.receive_as(|response| match response {
                    Response::Done => Some(None),
                    other => exit_status(other).map(Some),
                })
                .await
            },
        )
    }

    /// Waits for its end, which [`Events`] that are kept and not read can hold up.
    pub fn wait(&self) -> M::Result<'_, Status> {
        self.client.call(
            Ok(Request::LastEntry {
                id: self.id,
                wait: true,
            }),
            |mut call| async move {
                call.timeouts.per_message = None;
                call.receive_as(exit_status).await
            },
        )
    }
}

impl<M: Mode> Events<ProcessEvent, M> {
    /// Collects the events that are left, up to the process's end.
    pub fn output(self) -> M::Result<'static, ProcessOutput> {
        M::drive(collect(self))
    }
}

async fn collect<M: Mode>(mut events: Events<ProcessEvent, M>) -> Result<ProcessOutput> {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let mut truncated = false;
    loop {
        match events.expect_event().await? {
            ProcessEvent::Stdout(bytes) => truncated |= append_capped(&mut stdout, &bytes),
            ProcessEvent::Stderr(bytes) => truncated |= append_capped(&mut stderr, &bytes),
            ProcessEvent::Missed => truncated = true,
            ProcessEvent::Ended(status) => {
                return Ok(ProcessOutput {
                    status,
                    stdout,
                    stderr,
                    truncated,
                });
            }
        }
    }
}

pub(super) fn decode(entry: JournalEntry, _: &mut BundleReader) -> Option<ProcessEvent> {
    match entry {
        JournalEntry::Stdout(bytes) => Some(ProcessEvent::Stdout(bytes.into_vec())),
        JournalEntry::Stderr(bytes) => Some(ProcessEvent::Stderr(bytes.into_vec())),
        JournalEntry::Missed => Some(ProcessEvent::Missed),
        JournalEntry::Exited(status) => Some(ProcessEvent::Ended(Status::from_protocol(status))),
        _ => None,
    }
}

fn exit_status(response: Response) -> Option<Status> {
    match response {
        Response::Entry(JournalEntry::Exited(status)) => Some(Status::from_protocol(status)),
        _ => None,
    }
}

impl ProcessInfo {
    pub(super) fn from_response(response: Response) -> Option<Self> {
        let Response::Process { id, pid, spawn } = response else {
            return None;
        };
        Some(Self {
            id,
            pid,
            program: from_bytes(&spawn.program),
            args: spawn.args.iter().map(|arg| from_bytes(arg)).collect(),
            env: spawn
                .environment
                .env
                .iter()
                .map(|(name, value)| (from_bytes(name), from_bytes(value)))
                .collect(),
            user: spawn.environment.user,
            folder: from_bytes(&spawn.environment.folder),
            label: spawn.label,
        })
    }
}
