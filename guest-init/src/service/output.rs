//! Moves a process's output into a journal, and tells how the process ended.

use spacelet_protocol::service::JournalEntry;
use spacelet_protocol::{MAX_CHUNK, RunStatus};

use super::journal::Journal;
use crate::process::{Process, Stream};

const SIGKILL: u8 = libc::SIGKILL as u8;

/// Pushes each chunk of output to `journal`. Without a journal the output is dropped.
pub fn sink(journal: Option<&Journal>) -> impl FnMut(Stream, Vec<u8>) {
    move |stream, chunk| match (journal, stream) {
        (Some(journal), Stream::Stdout) => journal.push(JournalEntry::Stdout(chunk.into())),
        (Some(journal), Stream::Stderr) => journal.push(JournalEntry::Stderr(chunk.into())),
        (None, _) => {}
    }
}

/// Reads all the output that has been written so far.
pub fn drain(process: &mut Process, journal: Option<&Journal>) {
    // `FIONREAD` on a terminal counts only a part of what the terminal holds.
    process.drain_output(2 * MAX_CHUNK, sink(journal));
}

/// Waits for the main process, and returns why it ended.
pub fn reap(process: &mut Process, timed_out: bool) -> RunStatus {
    let status = process.tree.reap().unwrap_or(RunStatus::Signal(SIGKILL));
    status.with_kill_reason(timed_out, || process.tree.cgroup.ran_out_of_memory())
}
