//! The control connection to guest-init. Any fault on it ends the sandbox.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use spacelet_error::{During, Error, Result, StopReason, lock, printable};
use spacelet_protocol::{FrameReader, Reply, Request, encode};
use spacelet_worker::link::wait_for;
use spacelet_worker::supervisor::Worker;

/// How long the guest may take over a step that runs none of the user's code.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
pub(super) const OUT_OF_TURN: &str = "sent a message out of turn";
const LONGEST_GUEST_MESSAGE: usize = 1000;

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) worker: Worker,
    stream: UnixStream,
    /// Keeps frames whole when several threads send.
    sending: Mutex<()>,
    /// Whoever holds it has the turn.
    inbox: Mutex<Inbox>,
    /// When guest-init's answer to `Resume` was read.
    pub(super) resumed_at: OnceLock<Instant>,
}

#[derive(Debug, Default)]
struct Inbox {
    frames: FrameReader,
    /// `Resume` is sent ahead, so its answer comes before that of the next operation.
    awaits_resume: bool,
}

impl Channel {
    pub(super) fn new(worker: Worker, stream: UnixStream, resume_sent: bool) -> Self {
        let inbox = Inbox {
            awaits_resume: resume_sent,
            ..Inbox::default()
        };
        Self {
            worker,
            stream,
            sending: Mutex::default(),
            inbox: Mutex::new(inbox),
            resumed_at: OnceLock::new(),
        }
    }

    /// Waits for other operations to end.
    pub(super) fn turn(&self) -> Turn<'_> {
        Turn {
            channel: self,
            inbox: lock(&self.inbox),
        }
    }

    /// As [`Turn::await_resume`], without queueing behind an operation, which reads that answer too.
    pub(super) fn await_resume(&self) -> Result<()> {
        while self.resumed_at.get().is_none() {
            let inbox = match self.inbox.try_lock() {
                Ok(inbox) => inbox,
                Err(TryLockError::Poisoned(inbox)) => inbox.into_inner(),
                Err(TryLockError::WouldBlock) => {
                    std::thread::sleep(Duration::from_micros(200));
                    continue;
                }
            };
            return Turn {
                channel: self,
                inbox,
            }
            .await_resume();
        }
        Ok(())
    }

    pub(super) fn send(&self, request: &Request) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        let frame = frame(request)?;
        let _whole = lock(&self.sending);
        let mut rest = frame.as_slice();
        while !rest.is_empty() {
            match send(
                &self.stream,
                rest,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(count) => {
                    rest = &rest[count..];
                    Ok(())
                }
                Err(Errno::AGAIN) => wait_for(&self.stream, PollFlags::OUT, deadline),
                Err(error) => Err(error.into()),
            }
            .map_err(|error| self.broken(&error))?;
        }
        Ok(())
    }

    /// As [`Worker::end`], and wakes whoever is waiting for the guest.
    pub(super) fn end(&self, reason: StopReason) -> Error {
        let error = self.worker.end(reason);
        // A worker could keep its end open past its death, by sending it to us.
        let _ = self.stream.shutdown(Shutdown::Both);
        error
    }

    /// Ends the sandbox because guest-init did `what`.
    pub(super) fn violation(&self, what: &str) -> Error {
        self.end(StopReason::Misbehaved(format!("guest-init {what}")))
    }

    fn broken(&self, error: &io::Error) -> Error {
        match error.kind() {
            ErrorKind::TimedOut => self.end(StopReason::Unresponsive),
            ErrorKind::InvalidData => self.violation("sent a malformed message"),
            _ => {
                // A guest that shuts down closes it first, and the better reason follows.
                self.worker.await_end();
                self.violation("closed its connection")
            }
        }
    }
}

pub(super) fn frame(request: &Request) -> Result<Vec<u8>> {
    let mut frame = Vec::new();
    encode(request, &mut frame).during("send a request to the sandbox")?;
    Ok(frame)
}

/// The right to carry out one operation.
pub(super) struct Turn<'a> {
    pub(super) channel: &'a Channel,
    inbox: MutexGuard<'a, Inbox>,
}

impl Turn<'_> {
    /// The next reply if it has been read already. `Failed` becomes an error.
    pub(super) fn take(&mut self) -> Result<Option<Reply>> {
        loop {
            let reply = self
                .inbox
                .frames
                .take()
                .map_err(|error| self.channel.broken(&error))?;
            return match reply {
                Some(Reply::Done) if self.inbox.awaits_resume => {
                    self.inbox.awaits_resume = false;
                    self.channel.resumed_at.get_or_init(Instant::now);
                    self.channel.worker.meet()?;
                    continue;
                }
                Some(_) if self.inbox.awaits_resume => Err(self
                    .channel
                    .violation("could not renew the guest's randomness and clock")),
                Some(Reply::Failed { errno, message }) => Err(guest_error(errno, &message)),
                other => Ok(other),
            };
        }
    }

    /// Reads from the guest once, blocking until it sends something or ends.
    pub(super) fn fill(&mut self) -> Result<()> {
        match self.inbox.frames.fill(&self.channel.stream) {
            Ok(0) => Err(self.channel.broken(&ErrorKind::UnexpectedEof.into())),
            Err(error) if error.kind() != ErrorKind::Interrupted => {
                Err(self.channel.broken(&error))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn stream(&self) -> &UnixStream {
        &self.channel.stream
    }

    pub(super) fn receive_by(&mut self, deadline: Instant) -> Result<Reply> {
        loop {
            if let Some(reply) = self.take()? {
                return Ok(reply);
            }
            self.fill_by(deadline)?;
        }
    }

    /// Waits for the answer to the `Resume` that was sent ahead.
    pub(super) fn await_resume(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while self.inbox.awaits_resume {
            self.fill_by(deadline)?;
            if self.take()?.is_some() {
                return Err(self.out_of_turn());
            }
        }
        Ok(())
    }

    fn fill_by(&mut self, deadline: Instant) -> Result<()> {
        wait_for(self.stream(), PollFlags::IN, deadline)
            .map_err(|error| self.channel.broken(&error))?;
        self.fill()
    }

    /// Sends `request`, and waits for `Done`.
    pub(super) fn call(&mut self, request: &Request, patience: Duration) -> Result<()> {
        self.channel.send(request)?;
        match self.receive_by(Instant::now() + patience)? {
            Reply::Done => Ok(()),
            _ => Err(self.out_of_turn()),
        }
    }

    pub(super) fn out_of_turn(&self) -> Error {
        self.channel.violation(OUT_OF_TURN)
    }
}

/// What a guest's `Failed` becomes.
pub fn guest_error(errno: i32, message: &str) -> Error {
    Error::guest(
        match errno {
            0 => ErrorKind::Other,
            _ => io::Error::from_raw_os_error(errno).kind(),
        },
        printable(&message[..message.floor_char_boundary(LONGEST_GUEST_MESSAGE)]),
    )
}
