//! How a command says that it failed.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use spacelet_vmm::Error;

use crate::emulated;
use crate::output::Blocking;

const STEP_FAILED: u8 = 1;
pub const WRONG_USAGE: u8 = 2;
pub const TIMED_OUT: u8 = 124;
pub const OUR_FAULT: u8 = 125;
const CONSOLE_LINES: usize = 25;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Writes one line of our own to standard error, if anyone still reads that.
pub fn say(message: impl Display) {
    let _ = Blocking(io::stderr().lock()).write_all(format!("spacelet: {message}\n").as_bytes());
}

/// Writes a command's result to standard output. A reader that has left is no failure.
pub fn print(text: impl Display) -> Result<()> {
    match Blocking(io::stdout().lock()).write_all(text.to_string().as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::ours(format!(
            "cannot write to standard output: {error}"
        ))),
        _ => Ok(()),
    }
}

/// The exit status of a command that can't pass a guest's output on.
pub fn output_status(error: &io::Error) -> Result<u8> {
    if error.kind() == io::ErrorKind::BrokenPipe {
        // As for any program whose reader has left.
        return Ok(signal_status(libc::SIGPIPE));
    }
    Err(Failure::ours(format!("cannot write the output: {error}")))
}

/// The status that a shell gives a process killed by `signal`.
pub fn signal_status(signal: i32) -> u8 {
    128 + signal as u8
}

#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    /// One line, with the cause and the cure.
    pub message: String,
    /// The end of a dead guest's console.
    pub console: Option<String>,
}

impl Failure {
    pub fn usage(message: impl Display) -> Self {
        Self {
            status: WRONG_USAGE,
            ..Self::ours(message)
        }
    }

    pub fn ours(message: impl Display) -> Self {
        Self {
            status: OUR_FAULT,
            message: message.to_string(),
            console: None,
        }
    }

    /// A file that the user named can't be read.
    pub fn unreadable(path: &Path, error: &io::Error) -> Self {
        let cure = match error.kind() {
            io::ErrorKind::PermissionDenied => "its permissions",
            _ => "the path",
        };
        Self::usage(format!("cannot read {path:?}: {error}; check {cure}"))
    }

    /// Prints it, and returns the exit status.
    pub fn report(&self) -> u8 {
        let console = Vec::from_iter(self.console.iter().flat_map(|console| console.lines()));
        if console.is_empty() {
            say(&self.message);
        } else {
            let tail = console[console.len().saturating_sub(CONSOLE_LINES)..].join("\n  | ");
            say(format_args!(
                "{}; its console ended with:\n  | {tail}",
                self.message
            ));
        }
        self.status
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match &error {
            Error::Invalid { .. } | Error::UnknownTemplate { .. } => Self::usage(error),
            Error::Stopped { console, .. } => Self {
                console: Some(console.clone()),
                ..Self::ours(error)
            },
            Error::Step { .. } => Self {
                status: STEP_FAILED,
                ..Self::ours(error)
            },
            _ => Self::ours(error),
        }
    }
}

impl From<emulated::Error> for Failure {
    fn from(error: emulated::Error) -> Self {
        Self::ours(error)
    }
}

impl From<&clap::Error> for Failure {
    /// Joins the paragraphs ahead of the usage into one line.
    fn from(error: &clap::Error) -> Self {
        let text = error.to_string();
        let paragraphs = (text.trim_start_matches("error: ").split("\n\n"))
            .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
            .map(|part| Vec::from_iter(part.lines().map(str::trim)).join(" "));
        let line = Vec::from_iter(paragraphs).join("; ");
        Self::usage(line.replace(char::is_control, " ") + "; see --help")
    }
}
