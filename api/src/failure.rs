//! Why a subcommand failed, and the exit status for that.

use std::fmt::Display;
use std::io;
use std::path::Path;

use spacelet_server::report::{EXIT_INTERNAL, signal_exit_code};
use spacelet_server::{Code, Problem};
use spacelet_vmm::Error;

const EXIT_STEP_FAILED: u8 = 1;
const EXIT_USAGE: u8 = 2;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    /// One line, with the cause and what to do about it. Empty if a child process has printed that.
    pub message: String,
    /// The end of a dead guest's console.
    pub console: Option<String>,
}

impl Failure {
    pub fn new(status: u8, message: impl Display) -> Self {
        Self {
            status,
            message: message.to_string(),
            console: None,
        }
    }

    /// The user gave a wrong argument, variable or file.
    pub fn usage(message: impl Display) -> Self {
        Self::new(EXIT_USAGE, message)
    }

    /// Spacelet, this machine or the guest failed.
    pub fn internal(message: impl Display) -> Self {
        Self::new(EXIT_INTERNAL, message)
    }

    /// A file that the user named can't be read.
    pub fn unreadable(path: &Path, error: &io::Error) -> Self {
        spacelet_server::unreadable(path, error).into()
    }
}

pub trait Context<T> {
    /// Makes the error an internal failure. `action` completes "cannot ...".
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|error| Failure::internal(format!("cannot {action}: {error}")))
    }
}

/// The exit status of a subcommand that has failed to pass a guest's output on.
pub fn output_error_status(error: io::Error) -> Result<u8> {
    if error.kind() == io::ErrorKind::BrokenPipe {
        // As for any program whose reader has closed the pipe.
        return Ok(signal_exit_code(libc::SIGPIPE));
    }
    Err(error).context("write the output")
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match &error {
            Error::Invalid { .. } | Error::UnknownTemplate { .. } => Self::usage(error),
            Error::Stopped { console, .. } => Self {
                console: Some(console.clone()),
                ..Self::internal(error)
            },
            Error::Step { .. } => Self::new(EXIT_STEP_FAILED, error),
            _ => Self::internal(error),
        }
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        match problem.code {
            Code::Invalid | Code::NotFound => Self::usage(problem),
            _ => Self::internal(problem),
        }
    }
}

impl From<&clap::Error> for Failure {
    /// Joins the paragraphs that come before the usage into one line.
    fn from(error: &clap::Error) -> Self {
        let text = error.to_string();
        let paragraphs = text
            .trim_start_matches("error: ")
            .split("\n\n")
            .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
            .map(|part| Vec::from_iter(part.lines().map(str::trim)).join(" "));
        let line = Vec::from_iter(paragraphs).join("; ");
        Self::usage(line.replace(char::is_control, " ") + "; see --help")
    }
}
