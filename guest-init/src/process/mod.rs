//! A running process: its streams, its exit status, and killing it with all its descendants.

pub mod program;
pub mod spawn;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionread, read, retry_on_intr};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use spacelet_protocol::{MAX_CHUNK, RunStatus};

use crate::cgroup::Cgroup;
use crate::poll::{Interest, readable};
use crate::sys;

/// An output stream, and its index in [`Process::outputs`].
#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// A running program. Our ends of its pipes never block, and are `None` once closed.
pub struct Process {
    pub tree: ProcessTree,
    /// Readable once the main process has exited.
    pub pidfd: OwnedFd,
    /// Readable once a warm runner's program has ended, and only waits to be killed.
    pub exit_fifo: Option<OwnedFd>,
    pub stdin: Option<OwnedFd>,
    /// Standard output, then standard error.
    pub outputs: [Option<OwnedFd>; 2],
}

/// What a warm runner writes to its exit FIFO.
pub struct QuickExit {
    pub status: u8,
    /// It holds no descriptor, and will never run again.
    pub is_inert: bool,
}

impl Process {
    /// Call it once the exit FIFO is readable.
    pub fn read_quick_exit(&self) -> QuickExit {
        let mut report = [0; 2];
        if let Some(fifo) = &self.exit_fifo {
            let _ = read(fifo, &mut report);
        }
        QuickExit {
            status: report[1],
            is_inert: report[0] == b'0',
        }
    }

    /// What to poll for output, if output is `wanted` now.
    pub fn output_interests(&self, wanted: bool) -> [Interest<'_>; 2] {
        self.outputs
            .each_ref()
            .map(|pipe| pipe.as_ref().filter(|_| wanted).and_then(readable))
    }

    /// Reads up to `limit` bytes without blocking. Closes the stream at its end or on an error.
    pub fn read_output(&mut self, stream: Stream, limit: usize) -> Option<Vec<u8>> {
        let pipe = self.outputs[stream as usize].as_ref()?;
        let mut chunk = Vec::with_capacity(limit);
        match read(pipe, spare_capacity(&mut chunk)) {
            Ok(1..) => return Some(chunk),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.outputs[stream as usize] = None,
        }
        None
    }

    /// Passes one chunk from each stream that is `ready` to `sink`.
    pub fn read_ready_output(&mut self, ready: [bool; 2], mut sink: impl FnMut(Stream, Vec<u8>)) {
        for stream in STREAMS {
            if ready[stream as usize]
                && let Some(chunk) = self.read_output(stream, MAX_CHUNK)
            {
                sink(stream, chunk);
            }
        }
    }

    /// Passes to `sink` what each stream holds now, or up to `min_limit` bytes if that is more. It
    /// doesn't read to the end, since a process that is still alive could write for ever.
    pub fn drain_output(&mut self, min_limit: usize, mut sink: impl FnMut(Stream, Vec<u8>)) {
        for stream in STREAMS {
            let Some(pipe) = &self.outputs[stream as usize] else {
                continue;
            };
            let mut left = min_limit.max(ioctl_fionread(pipe).unwrap_or(0) as usize);
            while left > 0
                && let Some(chunk) = self.read_output(stream, left.min(MAX_CHUNK))
            {
                left = left.saturating_sub(chunk.len());
                sink(stream, chunk);
            }
        }
    }
}

/// A main process and its descendants. Dropping it kills them all.
pub struct ProcessTree {
    main: Child,
    /// A sleeping child of guest-init that shares the main process's pages, so that the guest's
    /// kernel copies them on write. It is killed when the main process is reaped.
    pub cow_holder: Option<Pid>,
    pub cgroup: Cgroup,
}

impl ProcessTree {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.main)
    }

    /// Whether any process that the main process started is still alive.
    pub fn has_descendants(&self) -> bool {
        !self
            .cgroup
            .contains_only([Some(self.pid()), self.cow_holder])
    }

    pub fn signal(&self, signal: i32) {
        // As with a signal from a terminal, a failure is not reported.
        let _ = sys::signal_group(self.pid(), signal);
    }

    pub fn kill(&mut self) {
        self.cgroup.kill();
        // The main process may have left the cgroup by using sudo.
        let _ = self.main.kill();
    }

    /// Waits for the main process, then kills what it left behind.
    pub fn reap_and_kill_rest(&mut self) -> io::Result<RunStatus> {
        let ending = self.reap()?;
        self.cgroup.kill_and_wait();
        Ok(ending)
    }

    /// Waits for the main process alone.
    pub fn reap(&mut self) -> io::Result<RunStatus> {
        let status = self.main.wait()?;
        if let Some(cow_holder) = self.cow_holder.take() {
            let _ = kill_process(cow_holder, Signal::KILL);
            let _ = retry_on_intr(|| waitpid(Some(cow_holder), WaitOptions::empty()));
        }
        Ok(match status.signal() {
            Some(signal) => RunStatus::Signal(signal as u8),
            None => RunStatus::Code(status.code().unwrap_or(-1) as u8),
        })
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        let _ = self.main.kill();
        let _ = self.reap_and_kill_rest();
    }
}
