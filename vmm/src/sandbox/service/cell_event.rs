//! What a cell does, and how it ends.

use super::rich::{CellError, Rich};
use crate::sandbox::program::Status;

/// Something that a cell did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum CellEvent {
    /// It began, as its interpreter's nth cell.
    Began(u64),
    /// It wrote to standard output.
    Stdout(Vec<u8>),
    /// It wrote to standard error.
    Stderr(Vec<u8>),
    /// It displayed something, such as a chart.
    Display(Rich),
    /// Its last expression had this value.
    Value(Rich),
    /// It raised an error.
    Error(CellError),
    /// Something is missing here: a result of over 32 MiB, or events that overflowed the journal.
    Missed,
    /// It ended. This is the last event.
    Ended(CellStatus),
}

/// How a cell ended. The context keeps its state in every case but the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CellStatus {
    /// It ran to its end.
    Succeeded,
    /// It raised an error.
    Failed,
    /// It was interrupted.
    Interrupted,
    /// It was interrupted at its deadline.
    TimedOut,
    /// Its interpreter ended, in this way, and needs a [restart](crate::Context::restart).
    InterpreterDied(Status),
}
