//! Why a device can't go on.

use std::io;

/// The guest broke a device's rules, or a device can't be restored or served. It ends the VM.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The driver wrote a register that it may not write, or not at that time.
    #[error("the guest's write to virtio register {offset:#x} {problem}")]
    Register {
        /// Where the register lies in the device's window.
        offset: u64,
        /// What is wrong with the write.
        problem: &'static str,
    },
    /// A queue's size, addresses or indices are invalid.
    #[error("a virtio queue of the guest is invalid: {0}")]
    Queue(String),
    /// A descriptor chain, or the request or packet in it, is malformed.
    #[error("the guest gave a device {0}")]
    Request(&'static str),
    /// Saved state is damaged, or doesn't fit the memory or disk that came with it.
    #[error("can't restore a device: {0}")]
    State(String),
    /// The host failed to store what the guest wrote, as when its own disk is full.
    #[error("the host cannot store the guest's disk: {0}")]
    Storage(io::Error),
    /// A system call that the device depends on failed.
    #[error("a device's system call failed: {0}")]
    Host(#[from] io::Error),
}

impl DeviceError {
    pub(crate) fn queue(problem: impl ToString) -> Self {
        Self::Queue(problem.to_string())
    }

    pub(crate) fn state(problem: impl ToString) -> Self {
        Self::State(problem.to_string())
    }
}
