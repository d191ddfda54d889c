//! Moves a process's output into a journal, and tells how the process ended.

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionread, read};
use spacelet_protocol::service::{Entry, Fate};
use spacelet_protocol::{Bytes, CHUNK, Ending};

use super::journal::Journal;
use super::waiting::{Interest, readable};
use crate::process::Process;

const ENTRIES: [fn(Bytes) -> Entry; 2] = [Entry::Stdout, Entry::Stderr];
const SIGKILL: u8 = libc::SIGKILL as u8;

pub fn interests(process: &Process, wanted: bool) -> [Interest<'_>; 2] {
    let pipes = process.outputs.each_ref();
    pipes.map(|pipe| pipe.as_ref().filter(|_| wanted).and_then(readable))
}

/// Reads once from each stream that is `ready`. Without a journal the bytes are dropped.
pub fn relay(process: &mut Process, ready: [bool; 2], journal: Option<&Journal>) {
    for stream in (0..2).filter(|&stream| ready[stream]) {
        relay_one(process, stream, journal);
    }
}

/// Reads all that has been written so far, and little more, since a writer could go on for ever.
pub fn drain(process: &mut Process, journal: Option<&Journal>) {
    for stream in 0..2 {
        let waiting = process.outputs[stream].as_ref().map(ioctl_fionread);
        // A terminal counts only a part of what it holds.
        let mut left = (waiting.and_then(Result::ok).unwrap_or(0) as usize).max(2 * CHUNK);
        while left > 0
            && let count @ 1.. = relay_one(process, stream, journal)
        {
            left = left.saturating_sub(count);
        }
    }
}

fn relay_one(process: &mut Process, stream: usize, journal: Option<&Journal>) -> usize {
    let Some(pipe) = &process.outputs[stream] else {
        return 0;
    };
    let mut chunk = Vec::with_capacity(CHUNK);
    match read(pipe, spare_capacity(&mut chunk)) {
        Ok(count @ 1..) => {
            journal.inspect(|journal| journal.push(ENTRIES[stream](chunk.into())));
            return count;
        }
        Err(Errno::AGAIN | Errno::INTR) => {}
        Ok(0) | Err(_) => process.outputs[stream] = None,
    }
    0
}

/// Waits for the main process.
pub fn fate(process: &mut Process, timed_out: bool) -> Fate {
    match process.tree.reap().unwrap_or(Ending::Signal(SIGKILL)) {
        Ending::Signal(SIGKILL) if timed_out => Fate::TimedOut,
        Ending::Signal(SIGKILL) if process.tree.cgroup.ran_out_of_memory() => Fate::OutOfMemory,
        Ending::Signal(signal) => Fate::Signal(signal),
        Ending::Code(code) => Fate::Code(code),
    }
}
