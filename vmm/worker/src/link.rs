//! The older names of [`ipc`](crate::ipc), for callers that have not moved to it.

use std::io;
use std::os::fd::OwnedFd;

use crate::ipc::Message;
pub use crate::ipc::{MessageSocket as Link, read_value as read_enclosure, wait_for};

/// As [`ipc::receive`](crate::ipc::receive), but returns the descriptors that no field took.
pub fn receive<M: Message>(socket: &OwnedFd) -> io::Result<Option<(M, Vec<OwnedFd>)>> {
    crate::ipc::receive_with_leftovers(socket)
}
