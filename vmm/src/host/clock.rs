//! The kinds of time that a host can have.

use serde::{Deserialize, Serialize};

/// What kind of time was measured.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    /// Real time on this machine.
    Native,
    /// A model: 1 ns for each instruction, of host and guest together.
    Counted,
    /// Real time, on a software CPU.
    Emulated,
}
