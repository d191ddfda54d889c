//! What both halves of the protocol share.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf as Bytes;

/// What guest-init announces once it has booted.
pub const VERSION: u32 = 2;
/// The host's vsock port for the control connection, which guest-init opens once it has booted.
pub const CONTROL_PORT: u32 = 1;
/// The guest's vsock port for calls to its service.
pub const SERVICE_PORT: u32 = 3;
/// The most bytes in one chunk of input, output, a file or a network connection.
pub const MAX_CHUNK: usize = 64 * 1024;
/// The home of `user`, and so the working folder unless the [`Settings`](crate::Settings) say
/// otherwise. Relative paths start at the working folder.
pub const HOME: &str = "/home/user";

const SIGKILL: u8 = 9;

/// The responses of one half of the protocol. It lets each end use one connection type for both.
pub trait Response: Serialize + DeserializeOwned + PartialEq {
    /// The requests of the same half.
    type Request: Serialize + DeserializeOwned;
    /// The vsock port of that half.
    const PORT: u32;
    /// The response for a success that has no value.
    const DONE: Self;

    /// Separates a `Failed` from the other responses.
    fn into_result(self) -> Result<Self, Failure>;
}

/// Why a request failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The system's error number, or 0.
    pub errno: i32,
    /// What failed, and why.
    pub message: String,
}

/// An interpreter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Language {
    /// `python3`.
    Python,
    /// `node`.
    JavaScript,
    /// `bash`.
    Bash,
}

/// How a program or a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunStatus {
    /// It exited with this status.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
    /// It was killed at its deadline.
    TimedOut,
    /// It was killed for lack of memory.
    OutOfMemory,
}

impl RunStatus {
    /// Replaces a death by `SIGKILL` with its reason, if that is known.
    #[must_use]
    pub fn with_kill_reason(self, timed_out: bool, out_of_memory: impl FnOnce() -> bool) -> Self {
        match self {
            Self::Signal(SIGKILL) if timed_out => Self::TimedOut,
            Self::Signal(SIGKILL) if out_of_memory() => Self::OutOfMemory,
            other => other,
        }
    }
}
