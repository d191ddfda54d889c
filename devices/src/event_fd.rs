//! Wakes the thread that polls a device.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// An eventfd, which is readable from [`signal`](Self::signal) until [`clear`](Self::clear).
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new(is_signalled: bool) -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(eventfd(is_signalled.into(), flags)?))
    }

    pub fn signal(&self) -> io::Result<()> {
        ignore_would_block(rustix::io::write(&self.0, &1u64.to_ne_bytes()))
    }

    pub fn clear(&self) -> io::Result<()> {
        ignore_would_block(rustix::io::read(&self.0, &mut [0u8; 8]))
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `EAGAIN` means that the eventfd was already signalled, or already clear.
fn ignore_would_block(result: Result<usize, Errno>) -> io::Result<()> {
    match result {
        Ok(_) | Err(Errno::AGAIN) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
