//! Waiting for descriptors, for other threads and for a deadline, all at once.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::retry_on_intr;

use crate::error::{Context, Result};

/// A descriptor and the events to wait for. `None` is never ready.
pub type Interest<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

/// `poll` skips negative descriptors, and `AT_FDCWD` is negative.
const SKIPPED: (BorrowedFd<'static>, PollFlags) = (rustix::fs::CWD, PollFlags::empty());

pub fn readable(fd: &impl AsFd) -> Interest<'_> {
    Some((fd.as_fd(), PollFlags::IN))
}

pub fn writable(fd: &impl AsFd) -> Interest<'_> {
    Some((fd.as_fd(), PollFlags::OUT))
}

/// Waits until an interest is ready or the deadline passes, and returns which are ready. An error
/// or a hang-up counts as ready. Never allocates.
pub fn wait_any<const N: usize>(
    interests: [Interest<'_>; N],
    deadline: Option<Instant>,
) -> [bool; N] {
    let mut fds = interests.map(|interest| {
        let (fd, events) = interest.unwrap_or(SKIPPED);
        PollFd::from_borrowed_fd(fd, events)
    });
    let _ = retry_on_intr(|| poll(&mut fds, deadline.and_then(time_until).as_ref()));
    fds.map(|fd| !fd.revents().is_empty())
}

/// Returns whether `interest` became ready before the deadline.
pub fn wait_until(interest: Interest<'_>, deadline: Instant) -> bool {
    wait_any([interest], Some(deadline)) == [true]
}

fn time_until(deadline: Instant) -> Option<Timespec> {
    Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
}

/// Wakes a thread that is polling. It is readable from `notify` until `clear`.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> Result<Arc<Self>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Arc::new(Self(event.context("make an eventfd")?)))
    }

    pub fn notify(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absent_and_idle_interests_are_not_ready() {
        let idle = EventFd::new().unwrap();
        let notified = EventFd::new().unwrap();
        notified.notify();
        let interests = [None, readable(&idle), readable(&notified)];
        assert_eq!(wait_any(interests, None), [false, false, true]);
        assert!(!wait_until(None, Instant::now()));
    }
}
