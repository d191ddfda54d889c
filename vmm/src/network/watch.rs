//! Has Tokio watch a socket that is read and written with flags of our own.
#![expect(
    unsafe_code,
    reason = "Tokio can't know that a descriptor stays the same"
)]

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::unix::AsyncFd;

pub(super) fn watch(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the result owns the descriptor, and no caller takes or replaces it.
    Ok(unsafe { AsyncFd::register(socket) }?)
}
