//! Attends a running program: its input, its output, signals for it, and its end.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionread, read, retry_on_intr, write};
use spacelet_protocol::{Bytes, CHUNK, Ending, Exit, INPUT_WINDOW, Reply, Request};

use crate::connection::Connection;
use crate::process::{Process, wait_for};
use crate::serve::Guest;

/// How many requests for later operations are read in search of a `Kill` behind them.
const MOST_POSTPONED: usize = 64;
/// A write can be refused while a few blocks are still free.
const FULL_DISK_BYTES: u64 = 256 * 1024;
/// How long a process that still holds descriptors may outlive its farewell. Most sandboxes don't.
const TEARDOWN_DELAY: Duration = Duration::from_millis(10);
const OUTPUT_REPLIES: [fn(Bytes) -> Reply; 2] = [Reply::Stdout, Reply::Stderr];

/// Relays between the host and `process`, up to and including `Exited`.
pub fn attend(
    connection: &mut Connection,
    process: Process,
    has_input: bool,
    guest: &Guest,
) -> io::Result<()> {
    let mut run = Attendant {
        connection,
        process,
        input: VecDeque::new(),
        input_ended: !has_input,
        input_taken: 0,
        postponed: Vec::new(),
    };
    loop {
        if let Some(end) = run.step()? {
            return run.finish(end, guest);
        }
    }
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
    end: Option<End>,
    outputs: [bool; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Death,
    Farewell,
}

impl Attendant<'_> {
    /// Does what can be done after one wait. Returns how the program has ended, if it has.
    fn step(&mut self) -> io::Result<Option<End>> {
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
        Ok(ready.end)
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
            watch(&self.process.farewell, true, PollFlags::IN, idle),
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
        let [request, died, farewell, stdout, stderr, _] =
            fds.map(|fd| !(fd.revents() - PollFlags::OUT).is_empty());
        let end = (died.then_some(End::Death)).or(farewell.then_some(End::Farewell));
        Ok(Ready {
            request,
            end,
            outputs: [stdout, stderr].map(|ready| ready && end.is_none()),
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

    fn finish(mut self, end: End, guest: &Guest) -> io::Result<()> {
        let relay = &guest.relay;
        // Before the leftovers die, since their unlinked files go with them.
        let disk_full = is_disk_full();
        let tree = &mut self.process.tree;
        let can_wait = end == End::Farewell && tree.is_alone() && relay.is_idle();
        let ending = match end {
            End::Death => tree.finish()?,
            End::Farewell if can_wait => Ending::Code(0),
            End::Farewell => {
                tree.kill();
                tree.finish().map(|_| Ending::Code(0))?
            }
        };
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
        if matches!(ending, Ending::Code(_)) && !can_wait {
            self.connection.send_some()?;
            relay.linger();
        }
        self.connection.put_back(self.postponed);
        let exit = Exit {
            ending,
            out_of_memory: self.process.tree.cgroup.ran_out_of_memory(),
            disk_full,
        };
        let must_die_soon = can_wait && !is_inert(&self.process);
        if can_wait {
            guest.runners().retire(self.process);
        }
        self.connection.send(&Reply::Exited(exit))?;
        if must_die_soon {
            let deadline = Instant::now() + TEARDOWN_DELAY;
            wait_for(&*self.connection, PollFlags::IN, deadline);
            guest.runners().kill_retired();
        }
        Ok(())
    }
}

fn is_inert(process: &Process) -> bool {
    let mut word = [0];
    (process.farewell.as_ref()).is_some_and(|fifo| read(fifo, &mut word).is_ok() && word == *b"0")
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
