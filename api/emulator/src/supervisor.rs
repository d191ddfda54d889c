//! Waits for a session to end, and handles signals and the boot's timeout meanwhile.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::error::{Context, Error};
use crate::frame::write_frame;
use crate::mux::BlockingChannel;
use crate::protocol::Interrupt;
use crate::qemu::Qemu;
use crate::session::{Event, Session};
use crate::sys::is_signal_ignored;

const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// How long output may stay stalled once the command was interrupted or the machine has died.
const STALLED_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs the session to its end, stops QEMU, and returns the command's exit status.
pub fn run(qemu: Qemu, session: Session, is_server: bool) -> Result<u8, Error> {
    let (sender, events) = mpsc::channel();
    forward_signals(sender.clone(), is_server).context("watch for signals")?;
    thread::spawn(move || _ = sender.send(Event::Finished(session.run(&sender))));
    let supervisor = Supervisor {
        events,
        control: None,
        open_outputs: 0,
        interrupted: false,
        is_server,
        stop_requests: 0,
    };
    supervisor.run(qemu)
}

fn forward_signals(events: Sender<Event>, is_server: bool) -> io::Result<()> {
    let watched = [SIGINT, SIGTERM, SIGHUP]
        .into_iter()
        .filter(|&signal| !is_signal_ignored(signal));
    let mut signals = Signals::new(watched)?;
    thread::spawn(move || {
        for signal in signals.forever() {
            // Once the machine has stopped, a signal has its default effect again.
            let has_stopped = events.send(Event::Signal(signal)).is_err();
            if has_stopped && !(is_server && signal == SIGHUP) {
                _ = emulate_default_handler(signal);
            }
        }
    });
    Ok(())
}

/// Blocks only on its events, so it always answers a signal.
struct Supervisor {
    events: Receiver<Event>,
    /// Set once the command has been sent.
    control: Option<BlockingChannel>,
    /// How many of the two output streams are not yet completely written.
    open_outputs: usize,
    interrupted: bool,
    is_server: bool,
    /// How many times a server has had `SIGINT` or `SIGTERM`.
    stop_requests: usize,
}

impl Supervisor {
    fn run(mut self, qemu: Qemu) -> Result<u8, Error> {
        let mut timeout = BOOT_TIMEOUT;
        let outcome = loop {
            let event = self.events.recv_timeout(timeout);
            let has_started = self.control.is_some();
            match event.map_err(|_| Error::BootTimeout(BOOT_TIMEOUT))? {
                Event::Booted => timeout = Duration::MAX,
                Event::Started(control) => {
                    self.control = Some(control);
                    self.open_outputs = 2;
                }
                Event::Signal(signal) if has_started && self.is_server => self.stop_server(signal),
                Event::Signal(SIGINT) if has_started => self.interrupt(),
                Event::Signal(signal) => return Ok(128 + signal as u8),
                Event::OutputEnded(written) => self.end_output(written)?,
                Event::Finished(outcome) => break outcome,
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
        self.wait_for_output(outcome)
    }

    /// A server saves its state at the first interrupt, and dies at the second. `SIGHUP` never counts
    /// as the second, because a closing terminal sends it repeatedly and systemd sends it with `SIGTERM`.
    fn stop_server(&mut self, signal: i32) {
        let counts = signal != SIGHUP;
        self.stop_requests += usize::from(counts);
        if !self.interrupted || (counts && self.stop_requests > 1) {
            self.interrupt();
        }
    }

    fn interrupt(&mut self) {
        self.interrupted = true;
        if let Some(control) = self.control.clone() {
            // On a thread, because the write blocks if the agent has stopped reading.
            thread::spawn(|| write_frame(control, &Interrupt));
        }
    }

    fn end_output(&mut self, written: io::Result<()>) -> Result<(), Error> {
        self.open_outputs -= 1;
        if self.is_server {
            return Ok(());
        }
        written.context("write the command's output")
    }

    fn wait_for_output(mut self, outcome: Result<u8, Error>) -> Result<u8, Error> {
        let timeout = match outcome {
            Ok(status) if !self.interrupted || i32::from(status) != 128 + SIGINT => Duration::MAX,
            _ => STALLED_OUTPUT_TIMEOUT,
        };
        while self.open_outputs > 0 {
            match self.events.recv_timeout(timeout) {
                Ok(Event::OutputEnded(written)) => self.end_output(written)?,
                Ok(Event::Signal(SIGHUP)) if self.is_server => {}
                Ok(Event::Signal(signal)) => return outcome.map(|_| 128 + signal as u8),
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
