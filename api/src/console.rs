//! The command's own output: results on standard output, and messages on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use spacelet_emulator::BlockingWriter;

use crate::failure::{Failure, Result};

/// How many of a dead guest's last console lines are shown.
const CONSOLE_TAIL_LINES: usize = 25;

/// Writes one line to standard error, after the command's name. A failure to write is ignored.
pub fn say(message: impl Display) {
    _ = BlockingWriter(io::stderr().lock()).write_all(format!("spacelet: {message}\n").as_bytes());
}

/// Writes a result to standard output. It is no failure if the reader has closed the pipe.
pub fn print(text: impl Display) -> Result<()> {
    match BlockingWriter(io::stdout().lock()).write_all(text.to_string().as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::internal(format!(
            "cannot write to standard output: {error}"
        ))),
        _ => Ok(()),
    }
}

/// Writes a failure to standard error, and returns its exit status.
pub fn report(failure: Failure) -> u8 {
    let console = Vec::from_iter(failure.console.iter().flat_map(|console| console.lines()));
    let message = &failure.message;
    if !console.is_empty() {
        let tail = console[console.len().saturating_sub(CONSOLE_TAIL_LINES)..].join("\n  | ");
        say(format_args!(
            "{message}; its console ended with:\n  | {tail}"
        ));
    } else if !message.is_empty() {
        say(message);
    }
    failure.status
}
