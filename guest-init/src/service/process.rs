//! Supervises a process: its output, the host's calls on it, its deadline, and what it leaves
//! running.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use rustix::io::{Errno, write};
use rustix::termios::{SpecialCodeIndex, tcgetattr};
use spacelet_protocol::service::{JournalEntry, ObjectKind, Request, Response, Spawn};

use super::call::{EventLoop, assume_account, spawn_as, unexpected_call};
use super::output;
use super::registry::{Message, MessageReceiver, Record, Registry, message_channel};
use crate::clock::{deadline_after, has_passed};
use crate::connection::ServiceConnection;
use crate::error::{Context, Error, Result};
use crate::files::os_str;
use crate::guest::Guest;
use crate::poll::{readable, wait_any, writable};
use crate::process::spawn::resize_terminal;
use crate::process::{Process, program};
use crate::sys;

const INPUT_ACTION: &str = "write to the process's input";

pub fn start<'a>(
    guest: &'a Guest,
    registry: &'a Registry,
    mut request: Spawn,
    connection: &ServiceConnection,
) -> Result<EventLoop<'a>> {
    registry.check_room(ObjectKind::Process)?;
    let account = assume_account(&request.environment.user)?;
    account.resolve_environment(&mut request.environment)?;
    let has_terminal = request.terminal.is_some();
    let mut command = program::executable(os_str(&request.program));
    command.args(request.args.iter().map(|argument| os_str(argument)));
    if has_terminal {
        command.env("TERM", "xterm-256color");
    }

    let (sender, receiver) = message_channel()?;
    guest.runners().mark_stale();
    let mut process = spawn_as(
        guest,
        command,
        &account,
        &request.environment,
        request.terminal,
    )?;
    if !request.has_input && !has_terminal {
        process.stdin = None;
    }

    let pid = process.tree.pid().as_raw_pid() as u32;
    let record = registry.add(ObjectKind::Process, pid, sender);
    let deadline = deadline_after(request.timeout_millis);
    record.set_listing(Response::Process {
        id: record.id,
        pid,
        spawn: request,
    });
    record.stream_to_host(connection);
    let mut supervised = SupervisedProcess {
        guest,
        record,
        process,
        has_terminal,
        deadline,
        main_deadline: None,
        is_running: true,
    };
    Ok(Box::new(move || {
        while supervised.is_running || supervised.process.tree.cgroup.is_populated() {
            supervised.step(&receiver);
        }
        registry.mark_ended(&supervised.record);
    }))
}

/// Waits until all of `bytes` is in the pipe, or the host hangs up.
pub fn write_input(
    record: &Record,
    mut bytes: &[u8],
    connection: &ServiceConnection,
) -> Result<Response> {
    let (sender, input_receiver) = mpsc::channel();
    record.send(Message::CloneInput(sender))?;
    let input = input_receiver.recv().map_err(|_| record.ended_error())?;
    while !bytes.is_empty() {
        match write(&input, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // A terminal with no reader left polls as writable, but accepts nothing.
            Err(Errno::AGAIN) if record.journal.ending().is_some() => {
                return Err(record.ended_error());
            }
            Err(Errno::AGAIN | Errno::INTR) => connection.wait_for(writable(&input))?,
            Err(error) => return Err(Error::new(INPUT_ACTION, error)),
        }
    }
    Ok(Response::Done)
}

struct SupervisedProcess<'a> {
    guest: &'a Guest,
    record: Arc<Record>,
    process: Process,
    has_terminal: bool,
    deadline: Option<Instant>,
    /// A deadline that is lifted when the main process ends.
    main_deadline: Option<Instant>,
    /// Whether the main process runs. Once it has exited, its descendants' output is dropped.
    is_running: bool,
}

impl SupervisedProcess<'_> {
    fn step(&mut self, receiver: &MessageReceiver) {
        let journal = Some(&*self.record.journal).filter(|_| self.is_running);
        let has_room = journal.is_none_or(|journal| journal.has_room());
        let [stdout, stderr] = self.process.output_interests(has_room);
        let end = if self.is_running {
            readable(&self.process.pidfd)
        } else {
            self.process.tree.cgroup.population_change()
        };
        let interests = [readable(&receiver.wakeup), end, stdout, stderr];
        let [woken, ended, stdout, stderr] = wait_any(interests, self.next_deadline());

        self.process
            .read_ready_output([stdout, stderr], output::sink(journal));
        if ended {
            self.record_exit(false);
        }
        if woken {
            receiver.handle_all(|message| self.handle(message));
        }
        if has_passed(self.next_deadline()) {
            self.kill(true);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        let main_deadline = self.main_deadline.filter(|_| self.is_running);
        self.deadline.into_iter().chain(main_deadline).min()
    }

    fn handle(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Call(Request::Stop(_)) => self.kill(false),
            _ if !self.is_running => return Err(self.record.ended_error()),
            Message::Call(Request::Signal(_, signal)) => {
                sys::signal_group(self.process.tree.pid(), signal)
                    .context(format_args!("send signal {signal}"))?
            }
            Message::CloneInput(sender) => {
                drop(sender.send(self.input()?.try_clone().context(INPUT_ACTION)?))
            }
            Message::Call(Request::CloseInput(_)) if self.has_terminal => {
                let terminal = self.input()?;
                let key = tcgetattr(terminal).context(INPUT_ACTION)?.special_codes
                    [SpecialCodeIndex::VEOF];
                write(terminal, &[key]).context(INPUT_ACTION)?;
            }
            Message::Call(Request::CloseInput(_)) => self.process.stdin = None,
            Message::Call(Request::Resize(_, size)) if self.has_terminal => {
                resize_terminal(self.input()?, size).context("resize the terminal")?;
            }
            Message::Call(Request::Resize(..)) => {
                return Err(Error::new("resize the terminal", Errno::INVAL)
                    .because("the process was started without one"));
            }
            Message::Call(Request::KillAfter(_, millis)) => {
                self.main_deadline = deadline_after(Some(millis))
            }
            _ => return Err(unexpected_call()),
        }
        Ok(())
    }

    fn input(&self) -> Result<&OwnedFd> {
        let closed = || Error::new(INPUT_ACTION, Errno::PIPE).because("it is not open");
        self.process.stdin.as_ref().ok_or_else(closed)
    }

    fn kill(&mut self, timed_out: bool) {
        self.deadline = None;
        self.process.tree.kill();
        let _ = self.process.tree.reap_and_kill_rest();
        self.record_exit(timed_out);
    }

    fn record_exit(&mut self, timed_out: bool) {
        if std::mem::take(&mut self.is_running) {
            let status = output::reap(&mut self.process, timed_out);
            output::drain(&mut self.process, Some(&self.record.journal));
            if !self.has_terminal {
                self.process.stdin = None;
            }
            self.guest.mounts.write_back();
            self.record.close(Some(JournalEntry::Exited(status)));
        }
    }
}
