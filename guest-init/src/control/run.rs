//! Supervises a running program: its input, its output, signals for it, and its exit.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, write};
use spacelet_protocol::RunStatus;
use spacelet_protocol::control::{Exit, INPUT_WINDOW, Request, Response};

use crate::connection::ControlConnection;
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::poll::{readable, wait_any, wait_until, writable};
use crate::process::{Process, QuickExit, Stream};

/// How many requests for later operations are read in search of a `Kill` behind them.
const MAX_POSTPONED: usize = 64;
/// A write can be refused while a few blocks are still free.
const FULL_DISK_BYTES: u64 = 256 * 1024;
/// How long a process that still holds descriptors may live on after a quick exit. Most sandboxes
/// are destroyed sooner.
const TEARDOWN_DELAY: Duration = Duration::from_millis(10);
const WAIT_ACTION: &str = "wait for the program";

/// Relays between the host and `process`, up to and including `Exited`.
pub fn supervise(
    connection: &mut ControlConnection,
    process: Process,
    has_input: bool,
    guest: &Guest,
) -> Result<()> {
    let mut run = RunningProgram {
        connection,
        process,
        input: VecDeque::new(),
        input_ended: !has_input,
        unacknowledged_input: 0,
        postponed: Vec::new(),
    };
    loop {
        run.handle_requests()?;
        if let Some(kind) = run.wait_and_read()? {
            return run.finish(kind, guest);
        }
    }
}

struct RunningProgram<'a> {
    connection: &'a mut ControlConnection,
    process: Process,
    /// Bytes that have been received, and are not yet in the pipe.
    input: VecDeque<u8>,
    input_ended: bool,
    /// How many bytes have gone into the pipe since the last `InputTaken`.
    unacknowledged_input: u32,
    /// Requests for later operations.
    postponed: Vec<Request>,
}

#[derive(Clone, Copy, PartialEq)]
enum ExitKind {
    /// The main process has exited.
    Normal,
    /// A warm runner has reported its status through its exit FIFO, and is still alive.
    Quick {
        status: u8,
        /// It holds no descriptor, and will never run again.
        is_inert: bool,
    },
}

impl RunningProgram<'_> {
    /// Handles the buffered requests, and writes all that can be written without blocking.
    fn handle_requests(&mut self) -> Result<()> {
        while self.wants_requests()
            && let Some(request) = self.connection.receive_buffered()?
        {
            self.handle(request);
        }
        self.write_input();
        self.connection.try_flush()?;
        if self.unacknowledged_input > 0 && !self.connection.has_queued() {
            let count = std::mem::take(&mut self.unacknowledged_input);
            self.connection.queue(&Response::InputTaken(count))?;
            self.connection.try_flush()?;
        }
        Ok(())
    }

    /// False only if the host has exceeded its limits.
    fn wants_requests(&self) -> bool {
        self.input.len() <= INPUT_WINDOW && self.postponed.len() < MAX_POSTPONED
    }

    fn handle(&mut self, request: Request) {
        let next_run_waits = self
            .postponed
            .iter()
            .any(|request| matches!(request, Request::Run(_)));
        match request {
            Request::Kill => self.process.tree.kill(),
            Request::Signal(signal) => self.process.tree.signal(signal),
            Request::Input(_) if !next_run_waits && self.input_ended => {}
            Request::Input(bytes) if !next_run_waits => self.input.extend(bytes.iter()),
            Request::InputEnd if !next_run_waits => self.input_ended = true,
            later => self.postponed.push(later),
        }
    }

    fn write_input(&mut self) {
        while let Some(stdin) = &self.process.stdin
            && !self.input.is_empty()
        {
            match write(stdin, self.input.as_slices().0) {
                Ok(count) => {
                    self.input.drain(..count);
                    self.unacknowledged_input += count as u32;
                }
                Err(Errno::AGAIN | Errno::INTR) => return,
                // The program closed its input. The host gets no more `InputTaken`, so it soon
                // stops sending.
                Err(_) => {
                    self.input.clear();
                    self.input_ended = true;
                }
            }
        }
        if self.input_ended {
            self.process.stdin = None;
        }
    }

    /// Waits once, and reads what is ready. Returns how the program has exited, if it has.
    fn wait_and_read(&mut self) -> Result<Option<ExitKind>> {
        // Output stays in the pipes while the host is behind, which blocks the program.
        let host_is_behind = self.connection.has_queued();
        // The socket is polled even for no events, so that a hang-up is noticed.
        let mut request_events = PollFlags::empty();
        request_events.set(PollFlags::IN, self.wants_requests());
        let [stdout, stderr] = self.process.output_interests(!host_is_behind);
        let interests = [
            Some((self.connection.as_fd(), request_events)),
            readable(&self.process.pidfd),
            self.process.exit_fifo.as_ref().and_then(readable),
            stdout,
            stderr,
            self.process
                .stdin
                .as_ref()
                .filter(|_| !self.input.is_empty())
                .and_then(writable),
            writable(&*self.connection).filter(|_| host_is_behind),
        ];
        let [has_request, exited, exited_quickly, stdout, stderr, ..] = wait_any(interests, None);

        if has_request {
            self.connection.fill_buffer()?;
        }
        if exited {
            return Ok(Some(ExitKind::Normal));
        }
        if exited_quickly {
            return Ok(Some(read_quick_exit(&self.process)));
        }
        self.process
            .read_ready_output([stdout, stderr], output_sink(self.connection));
        Ok(None)
    }

    fn finish(mut self, kind: ExitKind, guest: &Guest) -> Result<()> {
        // Checked before the remaining processes are killed, which frees their unlinked files.
        let disk_full = is_disk_full();
        let tree = &mut self.process.tree;
        let defers_kill =
            kind != ExitKind::Normal && !tree.has_descendants() && guest.relay.is_idle();
        let status = match kind {
            ExitKind::Normal => tree.reap_and_kill_rest().context(WAIT_ACTION)?,
            ExitKind::Quick { status, .. } if defers_kill => RunStatus::Code(status),
            ExitKind::Quick { status, .. } => {
                tree.kill();
                tree.reap_and_kill_rest().context(WAIT_ACTION)?;
                RunStatus::Code(status)
            }
        };
        self.process.drain_output(0, output_sink(self.connection));
        if matches!(status, RunStatus::Code(_)) && !defers_kill {
            self.connection.try_flush()?;
            guest.relay.linger();
        }
        guest.mounts.write_back();
        self.connection.put_back(self.postponed);
        let exit = Exit {
            status,
            out_of_memory: self.process.tree.cgroup.ran_out_of_memory(),
            disk_full,
        };
        if let Some(bytes) = self.process.tree.cgroup.peak_memory() {
            self.connection.queue(&Response::PeakMemory(bytes))?;
        }
        let must_die_soon = defers_kill && !matches!(kind, ExitKind::Quick { is_inert: true, .. });
        if defers_kill {
            guest.runners().defer_kill(self.process);
        }
        self.connection.send(&Response::Exited(exit))?;
        if must_die_soon {
            wait_until(readable(&*self.connection), Instant::now() + TEARDOWN_DELAY);
            guest.runners().kill_deferred();
        }
        Ok(())
    }
}

/// Queues each chunk of output for the host.
fn output_sink(connection: &mut ControlConnection) -> impl FnMut(Stream, Vec<u8>) {
    |stream, chunk| {
        let response = match stream {
            Stream::Stdout => Response::Stdout(chunk.into()),
            Stream::Stderr => Response::Stderr(chunk.into()),
        };
        // Queueing fails only for a message over the frame limit, which is far larger than a chunk.
        let _ = connection.queue(&response);
    }
}

fn read_quick_exit(process: &Process) -> ExitKind {
    let QuickExit { status, is_inert } = process.read_quick_exit();
    ExitKind::Quick { status, is_inert }
}

fn is_disk_full() -> bool {
    rustix::fs::statvfs("/")
        .is_ok_and(|disk| disk.f_bavail * disk.f_frsize < FULL_DISK_BYTES || disk.f_ffree == 0)
}
