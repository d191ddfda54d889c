//! One life of a zygote: its process, and the socket to it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{Shutdown, SocketFlags, shutdown};

use crate::link::{Link, link_pair, wait_for};
use crate::messages::{Order, Ready, Setup};

pub(super) const DIED: &str =
    "died; if memory ran out or seccomp refused a call, the kernel's log says so";
const PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it ends the zygote and all its workers, and waits for that.
#[derive(Debug)]
pub(super) struct Process {
    link: Link,
    child: Child,
}

impl Process {
    /// Also returns the layers of the jail that this host refused.
    pub(super) fn start(
        program: &[u8],
        setup: &Setup,
        files: &[OwnedFd],
    ) -> io::Result<(Self, Vec<String>)> {
        let (link, theirs) = link_pair(SocketFlags::empty())?;
        let child = launch(program, theirs)?;
        let process = Self { link, child };
        (process.link).send(setup, &Vec::from_iter(files.iter().map(AsFd::as_fd)))?;
        wait_for(&process.link.0, PollFlags::IN, Instant::now() + PATIENCE)?;
        match process.link.receive()? {
            Some((Ready(result), _)) => Ok((process, result.map_err(io::Error::other)?)),
            None => Err(io::Error::other(format!("it {DIED}"))),
        }
    }

    /// Descriptors on their way count against a limit, so a burst of orders may have to wait.
    pub(super) fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.link.send(order, files) {
                Err(error)
                    if error.raw_os_error() == Some(libc::ETOOMANYREFS)
                        && Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                result => return result,
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Not a mere close, since a fork of the embedder may hold the socket too.
        let _ = shutdown(&self.link.0, Shutdown::Both);
        let _ = self.child.wait();
    }
}

/// Runs the program in `bytes`, with `link` as its standard input and nothing else of ours.
fn launch(bytes: &[u8], link: Link) -> io::Result<Child> {
    const NAME: &str = "spacelet-zygote";
    // Kernels before 6.3 refuse the flag, and need none.
    let program = memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::EXEC)
        .or_else(|_| memfd_create(NAME, MemfdFlags::CLOEXEC))?;
    let mut program = File::from(program);
    program.write_all(bytes)?;
    Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .arg0(NAME)
        .env_clear()
        .stdin(link.0)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // Out of reach of the terminal's Ctrl-C, which is the supervisor's to handle.
        .process_group(0)
        .spawn()
}
