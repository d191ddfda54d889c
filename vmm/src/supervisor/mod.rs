//! The supervisor's handles on the zygote and its workers.

mod capture;
mod cgroup;
mod jail;
mod process;
mod usage;
mod worker;
mod zygote;

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

pub(crate) use self::capture::{Captured, Medium, Written, plan_file, read_only};
pub use self::jail::Jail;
pub(crate) use self::worker::Worker;
pub(crate) use self::zygote::{Disks, Zygote};
use crate::wire::Link;

const DIED: &str = "died; if memory ran out or seccomp refused a call, the kernel's log says so";

fn link_pair(flags: SocketFlags) -> io::Result<(Link, Link)> {
    let (one, other) = socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | flags,
        None,
    )?;
    Ok((Link(one), Link(other)))
}

/// Waits for `file` to be ready, or fails with `TimedOut`.
pub(crate) fn wait_for(file: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<()> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match poll(
            &mut [PollFd::new(&file, events)],
            left.try_into().ok().as_ref(),
        ) {
            Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
            Ok(_) => return Ok(()),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
