//! What a run came to, as an exit status, as notes and as JSON.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use spacelet_vmm::{Outcome, Status, Timings};

use super::Arguments;
use crate::failure::{Failure, OUR_FAULT, TIMED_OUT, signal_status};
use crate::host;

/// All that is known of a run, however far it got.
#[derive(Default)]
pub struct Record {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub outcome: Option<Outcome>,
    pub timings: Option<Timings>,
    pub first_result: Option<Duration>,
}

/// The name and the exit status of how a program ended.
pub fn describe(status: Status) -> (&'static str, u8) {
    match status {
        Status::Exited(code) => ("exited", code),
        Status::Signaled(signal) => ("signaled", signal_status(signal.into())),
        Status::TimedOut => ("timed_out", TIMED_OUT),
        Status::OutOfMemory => ("out_of_memory", signal_status(libc::SIGKILL)),
        _ => ("failed", OUR_FAULT),
    }
}

/// A line for each denial and each limit that the program ran into, with the flag that lifts it.
pub fn notes(outcome: &Outcome, arguments: &Arguments) -> Vec<String> {
    let memory = arguments.template.size.memory >> 20;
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
                arguments.stream_limit
            ),
        ),
    ];
    let limits = notes
        .into_iter()
        .filter_map(|(applies, note)| applies.then_some(note));
    let denials = outcome.denied.iter().map(ToString::to_string);
    denials.chain(limits).collect()
}

impl Record {
    pub fn to_json(&self, failure: Option<&Failure>) -> Value {
        let (status, exit_code) = match (failure, &self.outcome) {
            (None, Some(outcome)) => describe(outcome.status),
            _ => (
                "failed",
                failure.map_or(OUR_FAULT, |failure| failure.status),
            ),
        };
        let flag = |pick: fn(&Outcome) -> bool| self.outcome.as_ref().is_some_and(pick);
        let truncated = flag(|outcome| outcome.truncated);
        let millis = |time: Option<Duration>| time.map(|time| time.as_micros() as f64 / 1000.0);
        let mut object = json!({
            "status": status,
            "exit_code": exit_code,
            "truncated": truncated,
            "memory_ran_out": flag(|outcome| outcome.memory_ran_out),
            "disk_full": flag(|outcome| outcome.disk_full),
            "denied": self.outcome.as_ref().map_or(&[][..], |outcome| &outcome.denied),
            "timings": {
                "clock": host::clock(),
                "restore_ms": millis(self.timings.map(|timings| timings.restore)),
                "first_reply_ms": millis(self.timings.and_then(|timings| timings.first_reply)),
                "first_result_ms": millis(self.first_result),
            },
        });
        add_stream(&mut object, "stdout", &self.stdout, truncated);
        add_stream(&mut object, "stderr", &self.stderr, truncated);
        if let Some(failure) = failure {
            object["error"] = failure.message.as_str().into();
            object["console"] = failure.console.as_deref().into();
        }
        object
    }
}

/// JSON holds only text, so other output also comes whole in `NAME_base64`.
fn add_stream(object: &mut Value, name: &str, bytes: &[u8], truncated: bool) {
    let text = match str::from_utf8(bytes) {
        Ok(_) => bytes,
        // The limit fell inside a character.
        Err(error) if truncated && error.error_len().is_none() => &bytes[..error.valid_up_to()],
        Err(_) => {
            object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into();
            bytes
        }
    };
    object[name] = String::from_utf8_lossy(text).into();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(bytes: &[u8], truncated: bool) -> Value {
        let mut object = json!({});
        add_stream(&mut object, "out", bytes, truncated);
        object
    }

    #[test]
    fn text_is_text_and_other_bytes_are_kept_beside_it() {
        assert_eq!(stream("é\0".as_bytes(), false), json!({"out": "é\0"}));
        assert_eq!(
            stream(b"a\xc3", false),
            json!({"out": "a\u{fffd}", "out_base64": "YcM="})
        );
    }

    #[test]
    fn truncation_leaves_no_half_character() {
        assert_eq!(stream(b"a\xc3", true), json!({"out": "a"}));
    }
}
