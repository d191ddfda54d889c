//! The outer process's half of the protocol: sends the files and the command, and relays the streams.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use serde::Deserialize;

use crate::blocking::BlockingWriter;
use crate::error::{Context, Error};
use crate::frame::{read_frame, write_frame};
use crate::mux::{BlockingChannel, Multiplexer, Side};
use crate::protocol::{
    AgentMessage, CHUNK_BYTES, Channels, Layout, Start, WINDOW_BYTES, copy_stream, receive_file,
    relay_socket, send_file,
};

const USE_PORT: &str = "talk to the emulated host";
/// The most output that an ended command can leave behind: the largest pipe that an ordinary user
/// can make, and the chunk that the agent holds.
const MAX_LEFTOVER_BYTES: usize = (1 << 20) + CHUNK_BYTES;
const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What the supervisor waits for.
pub enum Event {
    Booted,
    /// The command was sent. Interrupts can now be written to this control channel.
    Started(BlockingChannel),
    Signal(i32),
    /// Standard output or standard error is completely written, or has failed.
    OutputEnded(io::Result<()>),
    Finished(Result<u8, Error>),
}

/// It has no values, since the agent may open no channel.
#[derive(Deserialize)]
enum AgentRequest {}

/// One command, and the port to the agent that will run it.
pub struct Session {
    pub port: UnixStream,
    pub layout: Layout,
    pub start: Start,
    pub input: Option<Vec<u8>>,
    pub link: Option<UnixStream>,
}

impl Session {
    /// Blocks until the agent reports the command's exit status. Output may still be on its way then.
    pub fn run(mut self, events: &Sender<Event>) -> Result<u8, Error> {
        let Channels {
            mut control,
            stdin,
            stdout,
            stderr,
            link,
        } = open_channels(self.port).context(USE_PORT)?;
        expect(&mut control, AgentMessage::Booted)?;
        _ = events.send(Event::Booted);
        send_layout(&mut control, &self.layout)?;
        expect(&mut control, AgentMessage::FilesReady)?;
        self.start.wall_time = UNIX_EPOCH.elapsed().unwrap_or_default();
        write_frame(&mut control, &self.start).context(USE_PORT)?;

        let input: Box<dyn Read + Send> = match self.input {
            Some(bytes) => Box::new(io::Cursor::new(bytes)),
            None => Box::new(ForegroundStdin {
                file: duplicate(io::stdin())?,
                events: events.clone(),
            }),
        };
        let outputs = [
            (stdout.clone(), duplicate(io::stdout())?),
            (stderr.clone(), duplicate(io::stderr())?),
        ];
        _ = events.send(Event::Started(control.clone()));
        thread::spawn(|| copy_stream(input, stdin));
        for (channel, file) in outputs {
            let events = events.clone();
            thread::spawn(move || _ = events.send(Event::OutputEnded(write_output(channel, file))));
        }
        if let Some(socket) = self.link {
            thread::spawn(|| relay_socket(socket, link));
        }

        expect(&mut control, AgentMessage::CommandEnded)?;
        // This lets the machine stop even if the output's reader is stalled.
        stdout.grow_window(MAX_LEFTOVER_BYTES);
        stderr.grow_window(MAX_LEFTOVER_BYTES);
        loop {
            match receive(&mut control)? {
                AgentMessage::FileChanged(index) => copy_back(&mut control, &self.layout, index)?,
                AgentMessage::Finished(status) => return Ok(status),
                _ => return Err(unexpected_message()),
            }
        }
    }
}

/// Waits until the agent has opened the port.
fn open_channels(mut port: UnixStream) -> io::Result<Channels> {
    port.read_exact(&mut [0])?;
    let refuse = |request: AgentRequest, _| match request {};
    let multiplexer =
        Multiplexer::start(port.try_clone()?, port, Side::Outer, WINDOW_BYTES, refuse);
    Channels::new(|| multiplexer.open(&()))
}

fn receive(control: &mut BlockingChannel) -> Result<AgentMessage, Error> {
    let message = read_frame(control).context(USE_PORT)?;
    tracing::debug!("the agent says {message:?}");
    match message {
        AgentMessage::Failed(cause) => Err(Error::Died(cause.replace(char::is_control, " "))),
        message => Ok(message),
    }
}

fn expect(control: &mut BlockingChannel, expected: AgentMessage) -> Result<(), Error> {
    if receive(control)? != expected {
        return Err(unexpected_message());
    }
    Ok(())
}

fn unexpected_message() -> Error {
    Error::Io {
        action: USE_PORT.into(),
        source: io::Error::other("a message came out of turn"),
    }
}

fn send_layout(control: &mut BlockingChannel, layout: &Layout) -> Result<(), Error> {
    write_frame(&mut *control, layout).context(USE_PORT)?;
    for copy in &layout.copies {
        File::open(&copy.path)
            .and_then(|file| send_file(control, &file))
            .context(format_args!("copy {:?} to the emulated host", copy.path))?;
    }
    Ok(())
}

fn copy_back(control: &mut BlockingChannel, layout: &Layout, index: usize) -> Result<(), Error> {
    let copy = layout
        .copies
        .get(index)
        .filter(|copy| copy.writable)
        .ok_or_else(unexpected_message)?;
    File::create(&copy.path)
        .and_then(|file| receive_file(control, &file))
        .context(format_args!("copy {:?} from the emulated host", copy.path))
}

/// It is no error if the file's reader leaves, or if the machine dies.
fn write_output(channel: BlockingChannel, file: File) -> io::Result<()> {
    let copied = copy_stream(channel.clone(), BlockingWriter(file));
    // If the command writes more, it gets `SIGPIPE`.
    channel.close();
    match copied {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            ) =>
        {
            Ok(())
        }
        copied => copied.map(drop),
    }
}

/// A handle without the standard library's buffer and lock.
fn duplicate(stream: impl AsFd) -> Result<File, Error> {
    stream
        .as_fd()
        .try_clone_to_owned()
        .map(File::from)
        .context("use the standard streams")
}

/// This process's standard input. It is read ahead of the command, so a terminal is read only while
/// this process is in the foreground: a background job that reads its terminal is stopped.
struct ForegroundStdin {
    file: File,
    events: Sender<Event>,
}

impl Read for ForegroundStdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            poll(&mut [PollFd::new(&self.file, PollFlags::IN)], None)?;
            if tcgetpgrp(&self.file).is_ok_and(|foreground| foreground != getpgrp()) {
                thread::sleep(FOREGROUND_POLL_INTERVAL);
                continue;
            }
            match self.file.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // A failed read ends the run, so that part of the input can't pass for all of it.
                // `EBADF` only means that there is no input, as under `nohup`.
                Err(error) if !matches!(error.raw_os_error(), Some(libc::EBADF | libc::EINTR)) => {
                    let failure = Err(io::Error::other(error)).context("read the command's input");
                    _ = self.events.send(Event::Finished(failure));
                    return Ok(0);
                }
                outcome => return outcome,
            }
        }
    }
}
