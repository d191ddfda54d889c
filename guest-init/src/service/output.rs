//! Moves a process's output into a journal, and tells how the process ended.

use spacelet_protocol::service::{Entry, Fate};
use spacelet_protocol::{CHUNK, Ending};

use super::journal::Journal;
use crate::process::{Process, Stream};

const SIGKILL: u8 = libc::SIGKILL as u8;

/// Pushes each chunk of output to `journal`. Without a journal the output is dropped.
pub fn sink(journal: Option<&Journal>) -> impl FnMut(Stream, Vec<u8>) {
    move |stream, chunk| match (journal, stream) {
        (Some(journal), Stream::Stdout) => journal.push(Entry::Stdout(chunk.into())),
        (Some(journal), Stream::Stderr) => journal.push(Entry::Stderr(chunk.into())),
        (None, _) => {}
    }
}

/// Reads all the output that has been written so far.
pub fn drain(process: &mut Process, journal: Option<&Journal>) {
    // `FIONREAD` on a terminal counts only a part of what the terminal holds.
    process.drain_output(2 * CHUNK, sink(journal));
}

/// Waits for the main process, and returns why it ended.
pub fn reap(process: &mut Process, timed_out: bool) -> Fate {
    match process.tree.reap().unwrap_or(Ending::Signal(SIGKILL)) {
        Ending::Signal(SIGKILL) if timed_out => Fate::TimedOut,
        Ending::Signal(SIGKILL) if process.tree.cgroup.ran_out_of_memory() => Fate::OutOfMemory,
        Ending::Signal(signal) => Fate::Signal(signal),
        Ending::Code(code) => Fate::Code(code),
    }
}
