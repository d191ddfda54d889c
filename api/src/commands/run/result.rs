//! What a run came to, as notes.

use spacelet_vmm::{Outcome, Status};

use super::Arguments;

/// A line for each denial and each limit that the program ran into, with the flag that lifts it.
pub fn notes(outcome: &Outcome, arguments: &Arguments) -> Vec<String> {
    let memory = arguments.template.size.machine.memory >> 20;
    let notes = [
        (
            outcome.status == Status::TimedOut,
            format!("timed out after {:?}; raise --timeout", arguments.timeout()),
        ),
        (
            outcome.memory_ran_out,
            format!(
                "out of memory: a process was killed, with {memory} MiB in the sandbox; raise --memory"
            ),
        ),
        (
            outcome.disk_full,
            "the sandbox's disk is full; raise --disk".into(),
        ),
        (
            outcome.truncated,
            format!(
                "output was truncated, at no more than {} bytes a stream; raise --stream-limit",
                arguments.stream_limit()
            ),
        ),
    ];
    let limits = notes
        .into_iter()
        .filter_map(|(applies, note)| applies.then_some(note));
    let denials = outcome.denied.iter().map(ToString::to_string);
    denials.chain(limits).collect()
}
