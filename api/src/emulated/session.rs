//! The outer half of a run: sends the files and the command, then relays streams and signals.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use super::error::{Context, Error};
use super::link::{Link, Router, receive_content};
use super::qemu::Qemu;
use super::sys;
use super::wire::{FIRST_SOCKET, Layout, Message, STDERR, STDIN, STDOUT, Start, out_of_turn};

const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// How long output may stay stalled once the command was interrupted or the machine has died.
const LAST_OUTPUT_LIMIT: Duration = Duration::from_secs(1);

enum Event {
    Booted,
    Started,
    Signal(i32),
    /// One output stream is written out, or can't be.
    Written(io::Result<()>),
    Ended(Result<u8, Error>),
}

/// Runs the command to its end, and returns its status.
pub fn run(
    qemu: Qemu,
    port: File,
    layout: Layout,
    start: Start,
    sockets: Vec<UnixStream>,
    is_server: bool,
) -> Result<u8, Error> {
    let (events, inbox) = mpsc::channel();
    let watched = [SIGINT, SIGTERM, SIGHUP]
        .into_iter()
        .filter(|&signal| !sys::is_ignored(signal));
    let mut signals = Signals::new(watched).context("watch for signals")?;
    let forward = events.clone();
    thread::spawn(move || {
        for number in signals.forever() {
            // Once the machine has stopped, a signal means what it usually does.
            let has_stopped = forward.send(Event::Signal(number)).is_err();
            if has_stopped && !(is_server && number == SIGHUP) {
                _ = emulate_default_handler(number);
            }
        }
    });

    let link = Link::new(port.try_clone().context("use the emulated host's port")?);
    let mut conversation = Conversation {
        port: BufReader::new(port),
        link: link.clone(),
        layout,
        sockets,
        events,
        has_input: !is_server,
    };
    thread::spawn(move || {
        let outcome = conversation.hold(start);
        _ = conversation.events.send(Event::Ended(outcome));
    });

    Supervisor {
        inbox,
        link,
        outputs: 0,
        interrupted: false,
        is_server,
        stop_requests: 0,
    }
    .supervise(qemu)
}

/// Waits only for events, so it always answers a signal.
struct Supervisor {
    inbox: Receiver<Event>,
    link: Link,
    /// Output streams that are not yet written out.
    outputs: usize,
    interrupted: bool,
    is_server: bool,
    /// How many times a server has had `SIGINT` or `SIGTERM`.
    stop_requests: usize,
}

impl Supervisor {
    fn supervise(mut self, qemu: Qemu) -> Result<u8, Error> {
        let mut limit = BOOT_LIMIT;
        let mut started = false;
        let outcome = loop {
            match self
                .inbox
                .recv_timeout(limit)
                .map_err(|_| Error::NoAnswer(BOOT_LIMIT))?
            {
                Event::Booted => limit = Duration::MAX,
                Event::Started => (started, self.outputs) = (true, 2),
                Event::Signal(number) if started && self.is_server => self.stop_server(number),
                Event::Signal(SIGINT) if started => self.interrupt(),
                Event::Signal(number) => return Ok(128 + number as u8),
                Event::Written(outcome) => self.note_written(outcome)?,
                Event::Ended(outcome) => break outcome,
            }
        };
        let outcome = match outcome {
            Err(Error::Io { source, .. }) if is_hangup(&source) => {
                Err(Error::Died(qemu.cause_of_death()))
            }
            outcome => {
                drop(qemu);
                outcome
            }
        };
        self.finish_output(outcome)
    }

    /// The server pauses its sandboxes at the first interrupt, and dies at the second. A closing
    /// terminal sends `SIGHUP` repeatedly, and systemd sends it with `SIGTERM`, so it never counts.
    fn stop_server(&mut self, signal: i32) {
        let counts = signal != SIGHUP;
        self.stop_requests += usize::from(counts);
        if !self.interrupted || (counts && self.stop_requests > 1) {
            self.interrupt();
        }
    }

    fn interrupt(&mut self) {
        self.interrupted = true;
        let link = self.link.clone();
        thread::spawn(move || link.send(&Message::Interrupt));
    }

    fn note_written(&mut self, outcome: io::Result<()>) -> Result<(), Error> {
        self.outputs -= 1;
        if self.is_server {
            return Ok(());
        }
        outcome.context("write the command's output")
    }

    fn finish_output(mut self, outcome: Result<u8, Error>) -> Result<u8, Error> {
        let limit = match outcome {
            Ok(status) if !self.interrupted || i32::from(status) != 128 + SIGINT => Duration::MAX,
            _ => LAST_OUTPUT_LIMIT,
        };
        while self.outputs > 0 {
            match self.inbox.recv_timeout(limit) {
                Ok(Event::Written(written)) => self.note_written(written)?,
                Ok(Event::Signal(SIGHUP)) if self.is_server => {}
                Ok(Event::Signal(number)) => return outcome.map(|_| 128 + number as u8),
                _ => break,
            }
        }
        outcome
    }
}

fn is_hangup(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset)
}

/// The thread that reads the port.
struct Conversation {
    port: BufReader<File>,
    link: Link,
    layout: Layout,
    sockets: Vec<UnixStream>,
    events: Sender<Event>,
    has_input: bool,
}

const TALK: &str = "talk to the emulated host";

impl Conversation {
    fn hold(&mut self, mut start: Start) -> Result<u8, Error> {
        let Message::Hello = self.receive()? else {
            return Err(out_of_turn()).context(TALK);
        };
        _ = self.events.send(Event::Booted);
        self.send_files()?;
        let Message::Ready = self.receive()? else {
            return Err(out_of_turn()).context(TALK);
        };
        start.wall_time = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        self.link.send(&Message::Start(start)).context(TALK)?;
        let mut router = self.connect_streams().context("use the standard streams")?;
        loop {
            match self.receive()? {
                Message::Stream(id, flow) => router.route(id, flow),
                Message::Changed(index) => self.take_back(index)?,
                Message::Exited(status) => return Ok(status),
                _ => return Err(out_of_turn()).context(TALK),
            }
        }
    }

    fn receive(&mut self) -> Result<Message, Error> {
        match Message::read(&mut self.port).context(TALK)? {
            Message::Failed(cause) => Err(Error::Died(cause.replace(char::is_control, " "))),
            message => Ok(message),
        }
    }

    fn send_files(&self) -> Result<(), Error> {
        self.link
            .send(&Message::Layout(self.layout.clone()))
            .context(TALK)?;
        for copy in &self.layout.copies {
            File::open(&copy.path)
                .and_then(|file| self.link.send_content(file))
                .context(format_args!("copy {:?} to the emulated host", copy.path))?;
        }
        Ok(())
    }

    fn take_back(&mut self, index: usize) -> Result<(), Error> {
        let copy = self.layout.copies.get(index).filter(|copy| copy.writable);
        let path = &copy.ok_or_else(out_of_turn).context(TALK)?.path;
        File::create(path)
            .and_then(|file| receive_content(&mut self.port, &file))
            .context(format_args!("copy {path:?} from the emulated host"))
    }

    fn connect_streams(&mut self) -> io::Result<Router> {
        let input: Box<dyn Read + Send> = if self.has_input {
            Box::new(Input(duplicate(io::stdin())?, self.events.clone()))
        } else {
            Box::new(io::empty())
        };
        let outputs = [
            (STDOUT, duplicate(io::stdout())?),
            (STDERR, duplicate(io::stderr())?),
        ];
        _ = self.events.send(Event::Started);
        let mut router = Router::default();
        let (stream, _) = router.outgoing(STDIN, &self.link);
        thread::spawn(|| stream.pump(input));
        for (id, sink) in outputs {
            let (stream, events) = (router.incoming(id, &self.link), self.events.clone());
            thread::spawn(move || _ = events.send(Event::Written(stream.pump(sink))));
        }
        for (id, socket) in (FIRST_SOCKET..).zip(self.sockets.drain(..)) {
            let streams = router.both_ways(id, &self.link);
            thread::spawn(|| streams.pump(socket));
        }
        Ok(router)
    }
}

/// A handle without the standard library's buffer and lock.
fn duplicate(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

/// Our standard input, which is read before the command asks for it.
struct Input(File, Sender<Event>);

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None)?;
            // A background job that reads its terminal is stopped.
            if tcgetpgrp(&self.0).is_ok_and(|foreground| foreground != getpgrp()) {
                thread::sleep(Duration::from_millis(100));
                continue;
            }
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // Part of the input must not pass for all of it. `nohup` leaves none to be read.
                Err(error) if !matches!(error.raw_os_error(), Some(libc::EBADF | libc::EINTR)) => {
                    let failure = Err(io::Error::other(error)).context("read the command's input");
                    _ = self.1.send(Event::Ended(failure));
                    return Ok(0);
                }
                outcome => return outcome,
            }
        }
    }
}
