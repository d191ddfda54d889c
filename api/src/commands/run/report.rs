//! What `spacelet run` itself prints about a run.

use spacelet_server::report::{RunFailure, RunRecord};
use spacelet_vmm::{Outcome, Status, Transfer};

use super::arguments::Arguments;
use crate::console::{print, say};
use crate::failure::{Failure, Result};
use crate::host;

const MAX_SKIPPED_FILES_SHOWN: usize = 5;

/// Prints the result for `--json`.
pub fn print_json(record: RunRecord, failure: Option<&Failure>) -> Result<()> {
    let failure = failure.map(|failure| RunFailure {
        exit_code: failure.status,
        message: failure.message.clone(),
        console: failure.console.clone(),
    });
    print(format_args!("{}\n", record.report(host::clock(), failure)))
}

/// Prints a line for each denial and each limit that the program ran into, with the flag that lifts it.
pub fn explain_outcome(outcome: &Outcome, arguments: &Arguments) {
    outcome.denied.iter().for_each(say);
    if outcome.status == Status::TimedOut {
        say(format_args!(
            "timed out after {:?}; raise --timeout",
            arguments.timeout()
        ));
    }
    if outcome.status == Status::CpuTimedOut {
        say("the program was killed at its limit on CPU time; raise --cpu-timeout");
    }
    if outcome.memory_ran_out {
        say(format_args!(
            "out of memory: a process was killed, with {} MiB in the sandbox; raise --memory",
            arguments.template.size.machine.memory >> 20
        ));
    }
    if outcome.disk_full {
        say("the sandbox's disk is full; raise --disk");
    }
    if outcome.truncated {
        say(format_args!(
            "output was truncated, at no more than {} bytes a stream; raise --stream-limit",
            arguments.stream_limit()
        ));
    }
}

pub fn warn_of_jail_gaps(gaps: &[String]) {
    if !gaps.is_empty() {
        say(format_args!(
            "warning: the sandbox's jail goes without {}; `spacelet doctor` has the cure",
            gaps.join(", and without ")
        ));
    }
}

pub fn warn_of_skipped_files(transfer: &Transfer, verb: &str) {
    let count = transfer.skipped.len().min(MAX_SKIPPED_FILES_SHOWN);
    let (shown, rest) = transfer.skipped.split_at(count);
    if !shown.is_empty() {
        let more = if rest.is_empty() { "" } else { " and more" };
        say(format_args!(
            "not {verb}, being links, special files or the like: {shown:?}{more}"
        ));
    }
}
