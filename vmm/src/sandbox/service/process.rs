//! Processes that run side by side, and outlast the call that starts them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use spacelet_error::Result;
use spacelet_protocol::CHUNK;
use spacelet_protocol::service::{Answer, Call, Entry, Fate, Kind, Size};

use super::assembly::Assembly;
use super::command::{Command, millis, os};
use super::events::{Events, append_capped};
use super::line::Client;
use crate::sandbox::{Blocking, Mode, Sandbox, Status};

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
    /// Its number in the guest.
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
    /// What it leaves running in the background goes on, unheard, until it is
    /// [killed](Process::kill) or reaches its deadline. A sandbox holds up to 256 at a time.
    pub fn spawn(
        &self,
        command: &Command,
    ) -> M::Result<'static, (Process<M>, Events<ProcessEvent, M>)> {
        M::drive(spawn(self.client(), command))
    }

    /// Runs a process to its end, and collects its output.
    pub fn execute(&self, command: &Command) -> M::Result<'static, ProcessOutput> {
        let spawned = spawn(self.client(), command);
        M::drive(async { collect(spawned.await?.1).await })
    }

    /// Finds a process by its [id](Process::id), if it runs or is among the last 1024 to end.
    pub fn process(&self, id: u64) -> M::Result<'static, Process<M>> {
        let client = self.client();
        M::drive(async move {
            let pid = client.find(Kind::Process, id).await?;
            Ok(Process { client, id, pid })
        })
    }

    /// The processes that were [spawned](Self::spawn) and still run, oldest first.
    pub fn processes(&self) -> M::Result<'static, Vec<ProcessInfo>> {
        let client = self.client();
        M::drive(async move { client.list(&Call::List(Kind::Process), describe).await })
    }
}

impl<M: Mode> Process<M> {
    /// Its name in this sandbox, which is never reused, and holds in the sandbox's copies too.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its number in the guest, which is also that of its group and its session.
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
            let mut calls = bytes
                .chunks(CHUNK)
                .map(|it| Call::Input(self.id, it.to_vec().into()));
            let Some(first) = calls.next() else {
                return Ok(());
            };
            let mut line = self.client.open(&first).await?;
            line.patience.each = None;
            for call in calls {
                line.done().await?;
                line.send(&call).await?;
            }
            line.done().await
        })
    }

    /// Closes its input. On a terminal this types Ctrl-D.
    pub fn close_input(&self) -> M::Result<'_, ()> {
        self.client.order(Call::CloseInput(self.id))
    }

    /// Resizes its terminal.
    pub fn resize(&self, columns: u16, rows: u16) -> M::Result<'_, ()> {
        self.client
            .order(Call::Resize(self.id, Size { columns, rows }))
    }

    /// Sends a signal to its process group.
    pub fn signal(&self, signal: i32) -> M::Result<'_, ()> {
        self.client.order(Call::Signal(self.id, signal))
    }

    /// Kills it and all that it started, and waits until they are gone. It may have ended already.
    pub fn kill(&self) -> M::Result<'_, ()> {
        self.client.order(Call::Stop(self.id))
    }

    /// Has the guest kill it and all that it started, if it still runs after `timeout`. Unlike
    /// [`Command::timeout`], this spares what it leaves in the background if it ends in time.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn kill_after(&self, timeout: Duration) -> M::Result<'_, ()> {
        self.client.order(Call::KillAfter(self.id, millis(timeout)))
    }

    /// How it ended, or `None` while it runs.
    pub fn status(&self) -> M::Result<'_, Option<Status>> {
        M::drive(async {
            let (id, wait) = (self.id, false);
            let mut line = self.client.open(&Call::Ending { id, wait }).await?;
            match line.receive().await? {
                Answer::Entry(Entry::Exited(fate)) => Ok(Some(status(fate))),
                Answer::Done => Ok(None),
                _ => Err(line.out_of_turn()),
            }
        })
    }

    /// Waits for its end, which [`Events`] that are kept and not read can hold up.
    pub fn wait(&self) -> M::Result<'_, Status> {
        M::drive(async {
            let (id, wait) = (self.id, true);
            let mut line = self.client.open(&Call::Ending { id, wait }).await?;
            line.patience.each = None;
            match line.receive().await? {
                Answer::Entry(Entry::Exited(fate)) => Ok(status(fate)),
                _ => Err(line.out_of_turn()),
            }
        })
    }
}

impl<M: Mode> Events<ProcessEvent, M> {
    /// Collects the events that are left, up to the process's end.
    pub fn output(self) -> M::Result<'static, ProcessOutput> {
        M::drive(collect(self))
    }
}

fn spawn<M: Mode>(
    client: Client<M>,
    command: &Command,
) -> impl Future<Output = Result<(Process<M>, Events<ProcessEvent, M>)>> + use<M> {
    let request = command.request();
    async move {
        let request = request?;
        let timeout = request.timeout_millis.map(Duration::from_millis);
        let mut line = client.open(&Call::Spawn(request)).await?;
        let (id, pid) = line.found().await?;
        let events = Events::new(line, 0, decode).await?;
        Ok((
            Process { client, id, pid },
            events.expecting_end_in(timeout),
        ))
    }
}

async fn collect<M: Mode>(events: Events<ProcessEvent, M>) -> Result<ProcessOutput> {
    let (mut stdout, mut stderr, mut truncated) = (Vec::new(), Vec::new(), false);
    let take = |event| {
        truncated |= match event {
            ProcessEvent::Stdout(bytes) => append_capped(&mut stdout, &bytes),
            ProcessEvent::Stderr(bytes) => append_capped(&mut stderr, &bytes),
            ProcessEvent::Missed => true,
            ProcessEvent::Ended(status) => return Some(status),
        };
        None
    };
    Ok(ProcessOutput {
        status: events.gather(take).await?,
        stdout,
        stderr,
        truncated,
    })
}

pub(super) fn decode(entry: Entry, _: &mut Assembly) -> Option<ProcessEvent> {
    match entry {
        Entry::Stdout(bytes) => Some(ProcessEvent::Stdout(bytes.into_vec())),
        Entry::Stderr(bytes) => Some(ProcessEvent::Stderr(bytes.into_vec())),
        Entry::Missed => Some(ProcessEvent::Missed),
        Entry::Exited(fate) => Some(ProcessEvent::Ended(status(fate))),
        _ => None,
    }
}

pub(super) fn describe(answer: Answer) -> Option<ProcessInfo> {
    let Answer::Process { id, pid, spawn } = answer else {
        return None;
    };
    let variables = spawn.surroundings.env.iter();
    Some(ProcessInfo {
        id,
        pid,
        program: os(&spawn.program),
        args: spawn.args.iter().map(|arg| os(arg)).collect(),
        env: variables
            .map(|(name, value)| (os(name), os(value)))
            .collect(),
        user: spawn.surroundings.user,
        folder: os(&spawn.surroundings.folder),
        label: spawn.label,
    })
}

pub(super) fn status(fate: Fate) -> Status {
    match fate {
        Fate::Code(code) => Status::Exited(code),
        Fate::Signal(signal) => Status::Signaled(signal & 0x7f),
        Fate::TimedOut => Status::TimedOut,
        Fate::OutOfMemory => Status::OutOfMemory,
    }
}
