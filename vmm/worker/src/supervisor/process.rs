//! One zygote process, and the socket to it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{Shutdown, SocketFlags, shutdown};
use tracing::debug;

use crate::ipc::{MessageSocket, receive, wait_for};
use crate::messages::{SetupRequest, SetupResponse, SpawnRequest};

/// Ends the message about a process that closed its socket without giving a reason.
pub(super) const DIED: &str =
    "died; if memory ran out or seccomp refused a call, the kernel's log says so";
const TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it ends the zygote and all its workers, and waits for that.
#[derive(Debug)]
pub(super) struct ZygoteProcess {
    socket: MessageSocket,
    child: Child,
}

impl ZygoteProcess {
    /// Also returns the layers of the jail that this host refused.
    pub(super) fn start(program: &[u8], setup: &SetupRequest) -> io::Result<(Self, Vec<String>)> {
        let (socket, their_socket) = MessageSocket::pair(SocketFlags::empty())?;
        let process = Self {
            socket,
            child: launch("spacelet-zygote", program, their_socket)?,
        };
        process.socket.send(setup)?;
        let jail_gaps = wait_until_ready(&process.socket)?;
        debug!(pid = process.child.id(), ?jail_gaps, "started a zygote");
        Ok((process, jail_gaps))
    }

    /// The kernel limits the descriptors that are in flight, so a burst of requests may have to wait.
    pub(super) fn send(&self, request: &SpawnRequest<BorrowedFd<'_>>) -> io::Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            match self.socket.send(request) {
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

impl Drop for ZygoteProcess {
    fn drop(&mut self) {
        // Closing is not enough, since a fork of the embedder may hold the socket too.
        let _ = shutdown(&self.socket.0, Shutdown::Both);
        let _ = self.child.wait();
    }
}

/// Waits for a new process to enter its jail, and returns the layers that this host refused.
pub(super) fn wait_until_ready(socket: &MessageSocket) -> io::Result<Vec<String>> {
    wait_for(&socket.0, PollFlags::IN, Instant::now() + TIMEOUT)?;
    match receive(&socket.0)? {
        Some(SetupResponse::Ready { jail_gaps }) => Ok(jail_gaps),
        Some(SetupResponse::Failed { error }) => Err(io::Error::other(error)),
        None => Err(io::Error::other(format!("it {DIED}"))),
    }
}

/// Runs the program in `bytes`, with `socket` as its standard input and with no environment.
pub(super) fn launch(name: &str, bytes: &[u8], socket: MessageSocket) -> io::Result<Child> {
    // Kernels before 6.3 refuse `MFD_EXEC`, and don't need it.
    let mut program = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::EXEC)
        .or_else(|_| memfd_create(name, MemfdFlags::CLOEXEC))
        .map(File::from)?;
    program.write_all(bytes)?;
    Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .arg0(name)
        .env_clear()
        .stdin(socket.0)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // The terminal's Ctrl-C then reaches only the supervisor.
        .process_group(0)
        .spawn()
}
