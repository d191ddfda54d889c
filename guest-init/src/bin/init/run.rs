//! Attends a running program: its input, its output, signals for it, and its end.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionread, read, retry_on_intr, write};
use spacelet_guest_init::{Bytes, CHUNK, Ending, Exit, INPUT_WINDOW, Reply, Request};

use crate::connection::Connection;
use crate::network::Relay;
use crate::process::Process;

/// How many requests for later operations are read in search of a `Kill` behind them.
const MOST_POSTPONED: usize = 64;
/// A write can be refused while a few blocks are still free.
const FULL_DISK_BYTES: u64 = 256 * 1024;
const OUTPUT_REPLIES: [fn(Bytes) -> Reply; 2] = [Reply::Stdout, Reply::Stderr];

/// Relays between the host and `process`, up to and including `Exited`.
pub fn attend(
    connection: &mut Connection,
    process: Process,
    has_input: bool,
    relay: &Relay,
) -> io::Result<()> {
    let mut run = Attendant {
        connection,
        process,
        input: VecDeque::new(),
        input_ended: !has_input,
        input_taken: 0,
        postponed: Vec::new(),
    };
    while !run.step()? {}
    run.finish(relay)
}

struct Attendant<'a> {
    connection: &'a mut Connection,
    process: Process,
    /// Received, and not yet in the pipe.
    input: VecDeque<u8>,
    input_ended: bool,
    /// In the pipe, and not yet acknowledged.
    input_taken: u32,
    postponed: Vec<Request>,
}

struct Ready {
    request: bool,
    ended: bool,
    outputs: [bool; 2],
}

impl Attendant<'_> {
    /// Does what can be done after one wait. Returns whether the main process has ended.
    fn step(&mut self) -> io::Result<bool> {
        while self.wants_requests()
            && let Some(request) = self.connection.take()?
        {
            self.handle(request);
        }
        self.feed_input();
        self.connection.send_some()?;
        if self.input_taken > 0 && !self.connection.has_queued() {
            let taken = std::mem::take(&mut self.input_taken);
            self.connection.queue(&Reply::InputTaken(taken))?;
            self.connection.send_some()?;
        }

        let ready = self.wait()?;
        if ready.request {
            self.connection.fill()?;
        }
        for stream in (0..2).filter(|&stream| ready.outputs[stream]) {
            self.relay_output(stream, CHUNK)?;
        }
        Ok(ready.ended)
    }

    /// Only a host that overruns its limits is ever left unread.
    fn wants_requests(&self) -> bool {
        self.input.len() <= INPUT_WINDOW && self.postponed.len() < MOST_POSTPONED
    }

    fn handle(&mut self, request: Request) {
        let next_run_waits = self
            .postponed
            .iter()
            .any(|it| matches!(it, Request::Run(_)));
        match request {
            Request::Kill => self.process.tree.kill(),
            Request::Signal(signal) => self.process.tree.signal(signal),
            Request::Input(_) if !next_run_waits && self.input_ended => {}
            Request::Input(bytes) if !next_run_waits => self.input.extend(bytes.iter()),
            Request::InputEnd if !next_run_waits => self.input_ended = true,
            later => self.postponed.push(later),
        }
    }

    fn feed_input(&mut self) {
        while let Some(stdin) = &self.process.stdin
            && !self.input.is_empty()
        {
            match write(stdin, self.input.as_slices().0) {
                Ok(count) => {
                    self.input.drain(..count);
                    self.input_taken += count as u32;
                }
                Err(Errno::AGAIN | Errno::INTR) => return,
                // The program closed its input. Unacknowledged, the host soon stops sending.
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

    fn wait(&self) -> io::Result<Ready> {
        // Output stays in the pipes while the host is behind, which holds the program back.
        let behind = self.connection.has_queued();
        let mut socket_events = PollFlags::empty();
        socket_events.set(PollFlags::IN, self.wants_requests());
        socket_events.set(PollFlags::OUT, behind);

        let idle = self.process.ended.as_fd();
        let [stdout, stderr] = &self.process.outputs;
        let mut fds = [
            PollFd::new(&*self.connection, socket_events),
            PollFd::new(&self.process.ended, PollFlags::IN),
            watch(stdout, !behind, PollFlags::IN, idle),
            watch(stderr, !behind, PollFlags::IN, idle),
            watch(
                &self.process.stdin,
                !self.input.is_empty(),
                PollFlags::OUT,
                idle,
            ),
        ];
        retry_on_intr(|| poll(&mut fds, None))?;
        let [request, ended, stdout, stderr, _] =
            fds.map(|fd| !(fd.revents() - PollFlags::OUT).is_empty());
        Ok(Ready {
            request,
            ended,
            outputs: [stdout && !ended, stderr && !ended],
        })
    }

    /// Queues up to `limit` bytes of a stream, and returns how many.
    fn relay_output(&mut self, stream: usize, limit: usize) -> io::Result<usize> {
        let Some(pipe) = &self.process.outputs[stream] else {
            return Ok(0);
        };
        let mut chunk = Vec::with_capacity(limit);
        match read(pipe, spare_capacity(&mut chunk)) {
            Ok(count @ 1..) => {
                self.connection
                    .queue(&OUTPUT_REPLIES[stream](chunk.into()))?;
                return Ok(count);
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.process.outputs[stream] = None,
        }
        Ok(0)
    }

    fn finish(mut self, relay: &Relay) -> io::Result<()> {
        // Before the leftovers die, since their unlinked files go with them.
        let disk_full = is_disk_full();
        let ending = self.process.tree.finish()?;
        for stream in 0..2 {
            // Not up to the pipe's end: a process that left the cgroup could write for ever.
            let pipe = self.process.outputs[stream].as_ref();
            let mut left = pipe.map_or(Ok(0), ioctl_fionread)? as usize;
            while left > 0
                && let count @ 1.. = self.relay_output(stream, left.min(CHUNK))?
            {
                left = left.saturating_sub(count);
            }
        }
        if matches!(ending, Ending::Code(_)) {
            self.connection.send_some()?;
            relay.linger();
        }
        self.connection.put_back(self.postponed);
        self.connection.send(&Reply::Exited(Exit {
            ending,
            out_of_memory: self.process.tree.cgroup.ran_out_of_memory(),
            disk_full,
        }))
    }
}

/// Watches `pipe` if it is open and `wanted`. Otherwise `idle` fills its place, since `poll`
/// reports a closed pipe even when asked for nothing.
fn watch<'a>(
    pipe: &'a Option<OwnedFd>,
    wanted: bool,
    events: PollFlags,
    idle: BorrowedFd<'a>,
) -> PollFd<'a> {
    match pipe {
        Some(pipe) if wanted => PollFd::new(pipe, events),
        _ => PollFd::from_borrowed_fd(idle, PollFlags::empty()),
    }
}

fn is_disk_full() -> bool {
    rustix::fs::statvfs("/")
        .is_ok_and(|disk| disk.f_bavail * disk.f_frsize < FULL_DISK_BYTES || disk.f_ffree == 0)
}
