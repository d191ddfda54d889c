//! Waiting for descriptors, for other threads and for a deadline, all at once.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::error::{Context, Result};

pub type Interest<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

/// Which of them are ready. It may return early with none.
pub fn wait<const N: usize>(interests: [Interest<'_>; N], deadline: Option<Instant>) -> [bool; N] {
    let wanted = interests.iter().flatten();
    let mut fds = Vec::from_iter(wanted.map(|&(fd, events)| PollFd::from_borrowed_fd(fd, events)));
    let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    let _ = poll(&mut fds, left.as_ref());
    let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
    interests.map(|interest| interest.is_some() && ready.next() == Some(true))
}

pub fn readable(fd: &impl AsFd) -> Interest<'_> {
    Some((fd.as_fd(), PollFlags::IN))
}

pub fn deadline(timeout_millis: Option<u64>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(timeout_millis?))
}

pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|at| at <= Instant::now())
}

/// Readable from when it is rung until it is silenced.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Result<Arc<Self>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Arc::new(Self(event.context("make an eventfd")?)))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
