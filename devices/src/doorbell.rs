//! Wakes the thread that polls a device.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// A descriptor that is readable from [`ring`](Self::ring) until [`clear`](Self::clear).
pub struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new(ringing: bool) -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(eventfd(ringing.into(), flags)?))
    }

    pub fn ring(&self) -> io::Result<()> {
        unless_already_so(rustix::io::write(&self.0, &1u64.to_ne_bytes()))
    }

    pub fn clear(&self) -> io::Result<()> {
        unless_already_so(rustix::io::read(&self.0, &mut [0u8; 8]))
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn unless_already_so(result: Result<usize, Errno>) -> io::Result<()> {
    match result {
        Ok(_) | Err(Errno::AGAIN) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
