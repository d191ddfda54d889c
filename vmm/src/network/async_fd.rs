//! Registers a socket with Tokio, for code that makes its own system calls on it.
#![expect(
    unsafe_code,
    reason = "Tokio can't know that a descriptor stays the same"
)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use tokio::io::unix::AsyncFd;

/// `socket` is an `OwnedFd` or an `Arc<UnixStream>`. Call this inside a runtime.
pub(crate) fn register<S: AsFd + AsRawFd + 'static>(socket: S) -> io::Result<AsyncFd<S>> {
    // SAFETY: both types keep one descriptor open while they live, and no caller replaces the
    // socket inside the result.
    Ok(unsafe { AsyncFd::register(socket) }?)
}
