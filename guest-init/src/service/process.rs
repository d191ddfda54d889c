//! Attends a process: its output, the host's orders, its deadline, and what it leaves running.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::{Errno, write};
use rustix::termios::{SpecialCodeIndex, tcgetattr};
use spacelet_protocol::service::{Answer, Entry, Kind, Spawn};

use super::line::Line;
use super::registry::{Inbox, Order, Record};
use super::waiting::{self, has_passed, readable, wait};
use super::{Attendant, Service, misplaced, output};
use crate::account::{Account, text};
use crate::error::{Context, Error, Result};
use crate::process::{Process, resize_terminal};
use crate::{program, sys};

const FEED: &str = "write to the process's input";

pub fn start<'a>(service: &'a Service, mut spawn: Spawn, line: &Line) -> Result<Attendant<'a>> {
    let registry = &service.registry;
    registry.check_room(Kind::Process)?;
    let account = Account::assume(&spawn.surroundings.user)?;
    account.settle(&mut spawn.surroundings)?;
    let mut command = program::executable(text(&spawn.program));
    command.args(spawn.args.iter().map(|argument| text(argument)));
    command.envs(spawn.terminal.map(|_| ("TERM", "xterm-256color")));
    account.furnish(&mut command, &spawn.surroundings);

    let (inbox, mailbox) = Inbox::new()?;
    service.guest.runners().spoil();
    let launcher = &service.guest.launcher;
    let mut process = launcher.spawn_as(account.user, command, None, spawn.terminal)?;
    let has_terminal = spawn.terminal.is_some();
    process.stdin.take_if(|_| !spawn.has_input && !has_terminal);

    let pid = process.tree.pid().as_raw_pid() as u32;
    let record = registry.add(Kind::Process, pid, mailbox);
    let (id, deadline) = (record.id, waiting::deadline(spawn.timeout_millis));
    record.list_as(Answer::Process { id, pid, spawn });
    record.announce(line);
    let mut attended = Attended {
        record,
        process,
        has_terminal,
        deadline,
        main_deadline: None,
        is_running: true,
    };
    Ok(Box::new(move || {
        while attended.is_running || attended.process.tree.cgroup.is_populated() {
            attended.step(&inbox);
        }
        registry.retire(&attended.record);
    }))
}

/// Waits until all of `bytes` is in the pipe, for as long as the host does.
pub fn feed(record: &Record, mut bytes: &[u8], line: &Line) -> Result<Answer> {
    let (sender, lent) = mpsc::channel();
    record.order(Order::LendInput(sender))?;
    let input = lent.recv().map_err(|_| record.has_ended())?;
    while !bytes.is_empty() {
        match write(&input, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // A terminal that nothing reads any more is ready, and yet takes nothing.
            Err(Errno::AGAIN) if record.journal.ending().is_some() => Err(record.has_ended())?,
            Err(Errno::AGAIN | Errno::INTR) => line.wait_for(input.as_fd(), PollFlags::OUT)?,
            Err(error) => return Err(Error::new(FEED, error)),
        }
    }
    Ok(Answer::Done)
}

struct Attended {
    record: Arc<Record>,
    process: Process,
    has_terminal: bool,
    deadline: Option<Instant>,
    /// A deadline that is lifted when the main process ends.
    main_deadline: Option<Instant>,
    /// The main process, that is. After it, its descendants' output is dropped.
    is_running: bool,
}

impl Attended {
    fn step(&mut self, inbox: &Inbox) {
        let journal = Some(&*self.record.journal).filter(|_| self.is_running);
        let has_room = journal.is_none_or(|journal| journal.has_room());
        let [stdout, stderr] = output::interests(&self.process, has_room);
        let end = match self.is_running {
            true => readable(&self.process.ended),
            false => Some((self.process.tree.cgroup.as_fd(), PollFlags::PRI)),
        };
        let interests = [readable(&inbox.bell), end, stdout, stderr];
        let [rung, ended, stdout, stderr] = wait(interests, self.next_deadline());

        output::relay(&mut self.process, [stdout, stderr], journal);
        if ended {
            self.conclude(false);
        }
        if rung {
            inbox.obey(|order| self.carry_out(order));
        }
        if has_passed(self.next_deadline()) {
            self.kill(true);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        let main_deadline = self.main_deadline.filter(|_| self.is_running);
        self.deadline.into_iter().chain(main_deadline).min()
    }

    fn carry_out(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Stop(_) => self.kill(false),
            _ if !self.is_running => return Err(self.record.has_ended()),
            Order::Signal(signal) => sys::signal_group(self.process.tree.pid(), signal)
                .context(format_args!("send signal {signal}"))?,
            Order::LendInput(sender) => drop(sender.send(self.input()?.try_clone().context(FEED)?)),
            Order::CloseInput if self.has_terminal => {
                let terminal = self.input()?;
                let key = tcgetattr(terminal).context(FEED)?.special_codes[SpecialCodeIndex::VEOF];
                write(terminal, &[key]).context(FEED)?;
            }
            Order::CloseInput => self.process.stdin = None,
            Order::Resize(size) if self.has_terminal => {
                resize_terminal(self.input()?, size).context("resize the terminal")?;
            }
            Order::Resize(_) => {
                let error = Error::new("resize the terminal", Errno::INVAL);
                return Err(error.because("the process was started without one"));
            }
            Order::KillAfter(millis) => self.main_deadline = waiting::deadline(Some(millis)),
            Order::Restart | Order::Interrupt | Order::Submit(..) => return Err(misplaced()),
        }
        Ok(())
    }

    fn input(&self) -> Result<&OwnedFd> {
        let closed = || Error::new(FEED, Errno::PIPE).because("it is not open");
        self.process.stdin.as_ref().ok_or_else(closed)
    }

    fn kill(&mut self, timed_out: bool) {
        self.deadline = None;
        self.process.tree.kill();
        let _ = self.process.tree.finish();
        self.conclude(timed_out);
    }

    fn conclude(&mut self, timed_out: bool) {
        if std::mem::take(&mut self.is_running) {
            let fate = output::fate(&mut self.process, timed_out);
            output::drain(&mut self.process, Some(&self.record.journal));
            self.process.stdin.take_if(|_| !self.has_terminal);
            self.record.conclude(Some(Entry::Exited(fate)));
        }
    }
}
