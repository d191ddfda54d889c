//! One run of a program: feeds its input, caps its output, and enforces its deadline.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use spacelet_error::{During, Error, Result, StopReason};
use spacelet_protocol::{Bytes, CHUNK, Ending, Exit, INPUT_WINDOW, Reply, Request};
use spacelet_proxy::{Denial, Proxy};

use super::channel::{Channel, Turn};
use super::program::{Outcome, Program, Status};

/// How long guest-init has to report a killed program, before the whole sandbox is ended.
const GRACE: Duration = Duration::from_secs(10);
const GRACE_TICK: Duration = Duration::from_millis(50);
const SIGKILL: u8 = libc::SIGKILL as u8;

pub(super) fn run(
    channel: &Channel,
    proxy: &Proxy,
    program: &Program,
    stdin: Option<BorrowedFd<'_>>,
    sinks: [&mut dyn Write; 2],
) -> Result<Outcome> {
    let has_input = stdin.is_some() || !program.input.is_empty();
    let request = Request::Run(program.request(has_input)?);
    let turn = channel.turn();
    channel.send(&request)?;

    let watch = Watch::default();
    let mut relay = Relay {
        turn,
        watch: &watch,
        input: has_input.then_some(Input {
            bytes: &program.input,
            file: stdin,
            window: INPUT_WINDOW,
        }),
        outputs: sinks.map(|sink| Capped {
            sink,
            room: program.output_limit,
        }),
        truncated: false,
        local_error: None,
    };
    // On a thread of its own, so that the deadline holds while a sink blocks.
    let exit = thread::scope(|scope| {
        let (_running, finished) = mpsc::channel();
        thread::Builder::new()
            .spawn_scoped(scope, || watch.enforce(channel, program.timeout, finished))
            .map_err(|error| {
                channel.end(StopReason::HostFailure(format!(
                    "no thread for its deadline: {error}"
                )))
            })?;
        relay.until_exit()
    });
    let denied = proxy.take_denials();
    match relay.local_error {
        Some(error) => Err(error),
        None => Ok(watch.outcome(exit?, relay.truncated, denied)),
    }
}

#[derive(Default)]
struct Watch {
    expired: AtomicBool,
    /// The relay is waiting for the caller's sink, rather than for the guest.
    in_sink: AtomicBool,
}

impl Watch {
    fn enforce(&self, channel: &Channel, timeout: Duration, finished: Receiver<()>) {
        let outlasts = |time| finished.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        if !outlasts(timeout) {
            return;
        }
        self.expired.store(true, Ordering::SeqCst);
        thread::scope(|scope| {
            // The relay may be stuck in a send to a hung guest, and this one would wait behind it.
            let _ = thread::Builder::new().spawn_scoped(scope, || channel.send(&Request::Kill));
            let mut grace = GRACE;
            while outlasts(GRACE_TICK) {
                // The guest's report waits behind its output, so a slow reader's time isn't its.
                if !self.in_sink.load(Ordering::SeqCst) {
                    grace = grace.saturating_sub(GRACE_TICK);
                }
                if grace.is_zero() {
                    channel.end(StopReason::Unresponsive);
                    return;
                }
            }
        });
    }

    fn outcome(&self, exit: Exit, truncated: bool, denied: Vec<Denial>) -> Outcome {
        let status = match exit.ending {
            Ending::Signal(SIGKILL) if self.expired.load(Ordering::SeqCst) => Status::TimedOut,
            Ending::Signal(SIGKILL) if exit.out_of_memory => Status::OutOfMemory,
            Ending::Signal(signal) => Status::Signaled(signal & 0x7f),
            Ending::Code(code) => Status::Exited(code),
        };
        Outcome {
            status,
            truncated,
            memory_ran_out: exit.out_of_memory,
            disk_full: exit.disk_full,
            denied,
        }
    }
}

/// What is left to send: `bytes`, and then all of `file`.
struct Input<'a> {
    bytes: &'a [u8],
    file: Option<BorrowedFd<'a>>,
    window: usize,
}

impl Input<'_> {
    /// The next chunk, which is empty at the end. `None` if there is none yet.
    fn next_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let most = self.window.min(CHUNK);
        let chunk = match self.file {
            Some(file) if self.bytes.is_empty() => {
                let mut chunk = vec![0; most];
                match rustix::io::read(file, &mut chunk) {
                    Ok(count) => chunk.truncate(count),
                    Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                    Err(error) => return Err(error.into()),
                }
                chunk
            }
            _ => self
                .bytes
                .split_off(..most.min(self.bytes.len()))
                .unwrap_or_default()
                .to_vec(),
        };
        self.window -= chunk.len();
        Ok(Some(chunk))
    }
}

struct Capped<'a> {
    sink: &'a mut dyn Write,
    room: u64,
}

struct Relay<'a, 'sink> {
    turn: Turn<'a>,
    watch: &'a Watch,
    /// `None` once its end is sent.
    input: Option<Input<'a>>,
    outputs: [Capped<'sink>; 2],
    truncated: bool,
    /// The first failure of the caller's input or sinks.
    local_error: Option<Error>,
}

impl Relay<'_, '_> {
    fn until_exit(&mut self) -> Result<Exit> {
        loop {
            match self.turn.take()? {
                Some(Reply::Stdout(bytes)) => self.write(0, &bytes)?,
                Some(Reply::Stderr(bytes)) => self.write(1, &bytes)?,
                Some(Reply::InputTaken(count)) => {
                    if let Some(input) = &mut self.input {
                        input.window = INPUT_WINDOW.min(input.window + count as usize);
                    }
                }
                Some(Reply::Exited(exit)) => return Ok(exit),
                Some(_) => return Err(self.turn.out_of_turn()),
                None if self.input_is_next() => self.feed()?,
                None => self.turn.fill()?,
            }
        }
    }

    /// Waits until input can be sent, or the guest should be read.
    fn input_is_next(&self) -> bool {
        let Some(input) = self.input.as_ref().filter(|input| input.window > 0) else {
            return false;
        };
        let Some(file) = input.file.filter(|_| input.bytes.is_empty()) else {
            return true;
        };
        let mut files = [
            PollFd::new(self.turn.stream(), PollFlags::IN),
            PollFd::new(&file, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut files, None)).is_ok()
            && !files[1].revents().is_empty()
    }

    fn feed(&mut self) -> Result<()> {
        match self
            .input
            .as_mut()
            .map_or(Ok(None), Input::next_chunk)
            .during("read the program's input")
        {
            Ok(None) => Ok(()),
            Ok(Some(chunk)) if chunk.is_empty() => {
                self.input = None;
                self.turn.channel.send(&Request::InputEnd)
            }
            Ok(Some(chunk)) => self.turn.channel.send(&Request::Input(Bytes::from(chunk))),
            Err(error) => self.abandon(error),
        }
    }

    fn write(&mut self, stream: usize, bytes: &[u8]) -> Result<()> {
        let output = &mut self.outputs[stream];
        let kept = &bytes[..output.room.min(bytes.len() as u64) as usize];
        output.room -= kept.len() as u64;
        self.truncated |= kept.len() < bytes.len();
        if kept.is_empty() || self.local_error.is_some() {
            return Ok(());
        }
        self.watch.in_sink.store(true, Ordering::SeqCst);
        let written = output
            .sink
            .write_all(kept)
            .and_then(|()| output.sink.flush());
        self.watch.in_sink.store(false, Ordering::SeqCst);
        written
            .during("write the program's output")
            .or_else(|error| self.abandon(error))
    }

    /// Kills the program, but sees the run to its end so that the sandbox stays usable.
    fn abandon(&mut self, error: Error) -> Result<()> {
        self.local_error.get_or_insert(error);
        self.input = None;
        self.turn.channel.send(&Request::Kill)
    }
}
