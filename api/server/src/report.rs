//! The result of a program as JSON, which is the same from `spacelet run --json` and from the server.

use std::fmt::{self, Write};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use spacelet_vmm::host::Clock;
use spacelet_vmm::{Error, Outcome, Status, Timings, proxy};
use utoipa::ToSchema;

use crate::utf8;

/// The exit code of a program that ran out of time.
pub const EXIT_TIMED_OUT: u8 = 124;
/// The exit code when Spacelet or the guest failed, rather than the program.
pub const EXIT_INTERNAL: u8 = 125;

/// The exit code that a shell gives a process killed by `signal`.
pub fn signal_exit_code(signal: i32) -> u8 {
    128 + signal as u8
}

/// Why Spacelet could not finish a run.
pub struct RunFailure {
    pub exit_code: u8,
    pub message: String,
    /// The end of a dead guest's console.
    pub console: Option<String>,
}

impl From<Error> for RunFailure {
    fn from(error: Error) -> Self {
        Self {
            exit_code: EXIT_INTERNAL,
            message: error.to_string(),
            console: match error {
                Error::Stopped { console, .. } => Some(console),
                _ => None,
            },
        }
    }
}

/// All that is known of a run, however far it got.
#[derive(Default)]
pub struct RunRecord {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub outcome: Option<Outcome>,
    pub timings: Option<Timings>,
    pub first_result: Option<Duration>,
    pub files: OutputFiles,
}

/// The files that a run made or changed, and that match its `outputs`.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct OutputFiles {
    pub files: Vec<OutputFile>,
    /// The first 100 that are left out, being past a limit or no plain, readable files.
    pub skipped_files: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct OutputFile {
    /// Relative to the working directory.
    pub path: String,
    pub content_base64: String,
}

/// What a program has used. Each is null if it is not known.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct RunUsage {
    /// The whole sandbox's, as the host measures it.
    cpu_seconds: Option<f64>,
    /// The most that the program's processes held at once, as the guest reports it.
    peak_memory_bytes: Option<u64>,
}

/// How a program ended.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub status: RunStatus,
    /// As a shell would give it: 128 plus a signal's number, 124 for a timeout, 125 for `failed`.
    pub exit_code: u8,
}

/// `failed` means that Spacelet or the guest did, rather than the program.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Fate)]
pub enum RunStatus {
    Exited,
    Signaled,
    TimedOut,
    CpuTimedOut,
    OutOfMemory,
    Failed,
}

/// What a program wrote.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Streams {
    stdout: String,
    /// The exact bytes, only if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    stderr: String,
    /// The exact bytes, only if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    /// Whether output was dropped.
    truncated: bool,
}

/// Something that the network policy refused, or that could not be reached.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Denial {
    pub destination: String,
    /// Set if the policy allowed it, and the connection failed.
    pub unreachable: bool,
    pub reason: String,
    /// The flag of `spacelet run` that would allow it.
    pub flag: Option<String>,
    pub count: u64,
}

/// What a run came to.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = RunResult)]
pub struct Report {
    #[serde(flatten)]
    pub ending: Ending,
    #[serde(flatten)]
    streams: Streams,
    /// Whether any process was killed for want of memory.
    memory_ran_out: bool,
    disk_full: bool,
    denied: Vec<Denial>,
    usage: RunUsage,
    #[serde(flatten)]
    files: OutputFiles,
    timings: RunTimings,
    /// Only for `failed`: the cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// Only for `failed`: the end of a dead guest's console.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    console: Option<Option<String>>,
}

/// Each is counted from the start of the sandbox.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Timings)]
pub struct RunTimings {
    /// `native`, `emulated` or `counted`.
    #[schema(value_type = String)]
    clock: Clock,
    restore_ms: Option<f64>,
    first_reply_ms: Option<f64>,
    first_result_ms: Option<f64>,
}

impl From<Status> for Ending {
    fn from(status: Status) -> Self {
        let (status, exit_code) = match status {
            Status::Exited(code) => (RunStatus::Exited, code),
            Status::Signaled(signal) => (RunStatus::Signaled, signal_exit_code(signal.into())),
            Status::TimedOut => (RunStatus::TimedOut, EXIT_TIMED_OUT),
            Status::CpuTimedOut => (RunStatus::CpuTimedOut, EXIT_TIMED_OUT),
            Status::OutOfMemory => (RunStatus::OutOfMemory, signal_exit_code(libc::SIGKILL)),
            _ => (RunStatus::Failed, EXIT_INTERNAL),
        };
        Self { status, exit_code }
    }
}

impl Denial {
    pub(crate) fn list(denials: Vec<proxy::Denial>) -> Vec<Self> {
        denials
            .into_iter()
            .map(|denial| Self {
                destination: denial.destination,
                unreachable: denial.unreachable,
                reason: denial.reason,
                flag: denial.flag,
                count: denial.count,
            })
            .collect()
    }
}

impl Streams {
    pub fn new(stdout: &[u8], stderr: &[u8], truncated: bool) -> Self {
        let (stdout, stdout_base64) = text_and_bytes(stdout, truncated);
        let (stderr, stderr_base64) = text_and_bytes(stderr, truncated);
        Self {
            stdout,
            stdout_base64,
            stderr,
            stderr_base64,
            truncated,
        }
    }
}

impl RunRecord {
    pub fn report(self, clock: Clock, failure: Option<RunFailure>) -> Report {
        let failure = failure.as_ref();
        let outcome = self.outcome.as_ref();
        let ending = match (failure, outcome) {
            (None, Some(outcome)) => outcome.status.into(),
            _ => Ending {
                status: RunStatus::Failed,
                exit_code: failure.map_or(EXIT_INTERNAL, |failure| failure.exit_code),
            },
        };
        let millis = |time: Option<Duration>| time.map(|time| time.as_micros() as f64 / 1000.0);
        Report {
            ending,
            streams: Streams::new(
                &self.stdout,
                &self.stderr,
                outcome.is_some_and(|outcome| outcome.truncated),
            ),
            memory_ran_out: outcome.is_some_and(|outcome| outcome.memory_ran_out),
            disk_full: outcome.is_some_and(|outcome| outcome.disk_full),
            denied: Denial::list(
                outcome
                    .map(|outcome| outcome.denied.clone())
                    .unwrap_or_default(),
            ),
            usage: RunUsage {
                cpu_seconds: outcome.map(|outcome| outcome.cpu_time.as_micros() as f64 / 1e6),
                peak_memory_bytes: outcome.and_then(|outcome| outcome.peak_memory),
            },
            files: self.files,
            timings: RunTimings {
                clock,
                restore_ms: millis(self.timings.map(|timings| timings.restore)),
                first_reply_ms: millis(self.timings.and_then(|timings| timings.first_reply)),
                first_result_ms: millis(self.first_result),
            },
            error: failure.map(|failure| failure.message.clone()),
            console: failure.map(|failure| failure.console.clone()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        JsonLine(self).fmt(formatter)
    }
}

/// Displays a value as one line of JSON that can't act on a terminal.
pub struct JsonLine<T>(pub T);

impl<T: Serialize> fmt::Display for JsonLine<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let json = serde_json::to_string(&self.0).map_err(|_| fmt::Error)?;
        // JSON allows these characters unescaped, but they control a terminal, or end or reorder a line.
        json.chars().try_for_each(|character| match character {
            '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                write!(formatter, "\\u{:04x}", u32::from(character))
            }
            _ => formatter.write_char(character),
        })
    }
}

/// Output as text, and also its exact bytes in base64 if they are not UTF-8.
pub(crate) fn text_and_bytes(bytes: &[u8], truncated: bool) -> (String, Option<String>) {
    match utf8::as_text(bytes, truncated) {
        Some(text) => (text.into(), None),
        None => (
            String::from_utf8_lossy(bytes).into(),
            Some(BASE64_STANDARD.encode(bytes)),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_text_and_other_bytes_are_kept_beside_it() {
        assert_eq!(
            text_and_bytes("é\0".as_bytes(), false),
            ("é\0".into(), None)
        );
        assert_eq!(
            text_and_bytes(b"a\xc3", false),
            ("a\u{fffd}".into(), Some("YcM=".into()))
        );
    }

    #[test]
    fn output_comes_back_exactly_from_a_line_that_cannot_act_on_a_terminal() {
        let output = "é\x1b[2J\x7f\u{85}\u{9b}2J\\\u{202e}\u{2028}";
        let record = RunRecord {
            stdout: output.into(),
            ..RunRecord::default()
        };
        let line = record.report(Clock::Native, None).to_string();
        assert!(
            line.chars()
                .all(|character| character == 'é' || matches!(character, ' '..='~')),
            "{line:?}"
        );
        let parsed: serde_json::Value = serde_json::from_str(&line).unwrap();
        assert_eq!(parsed["stdout"], output);
    }

    #[test]
    fn truncation_leaves_no_half_character() {
        assert_eq!(text_and_bytes(b"a\xc3", true), ("a".into(), None));
    }
}
