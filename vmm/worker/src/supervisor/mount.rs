//! Starts the server of a mount, answers its requests for space, and ends it with its stream.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::SocketFlags;
use tracing::debug;

use super::jail::Jail;
use super::process::{launch, wait_until_ready};
use crate::ipc::{MessageSocket, receive};
use crate::messages::{MountRequest, ReserveRequest, ReserveResponse};

/// A limit on the space that a guest takes in a mounted folder.
pub trait MountQuota: Send + Sync {
    /// Whether the guest may write `bytes` more. If not, it gets `EDQUOT`. This may block.
    ///
    /// A mount asks in steps of a few MiB, for all that it writes or creates, and never gives any
    /// back. So measure the folder again when the total passes the limit. `unlinked` is the space of
    /// this mount's files that are deleted but still open, which measuring can't see.
    ///
    /// While it is in use, a mount also asks for 0 bytes every second, even if it is read-only. It
    /// changes nothing until it has the answer.
    fn reserve(&self, bytes: u64, unlinked: u64) -> bool;
}

/// A folder to serve.
#[derive(Clone, Copy)]
pub struct ServedFolder<'a> {
    /// An open descriptor of it.
    pub folder: BorrowedFd<'a>,
    /// Whether the guest may change it.
    pub writable: bool,
    /// The limit on what the guest writes.
    pub quota: Option<&'a Arc<dyn MountQuota>>,
}

/// Dropping it kills the server, which releases the guest's locks.
struct ServerProcess {
    socket: MessageSocket,
    child: Child,
}

impl ServedFolder<'_> {
    /// Runs `program`, a static `spacelet-mount-server`, until `stream` closes.
    pub fn serve(self, program: &[u8], stream: UnixStream, jail: &Jail) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        let (socket, their_socket) = MessageSocket::pair(SocketFlags::empty())?;
        let process = ServerProcess {
            socket,
            child: launch("spacelet-mount", program, their_socket)?,
        };
        process.socket.send(&MountRequest {
            folder: self.folder,
            stream: stream.as_fd(),
            writable: self.writable,
            has_quota: self.quota.is_some(),
            strict: jail.strict,
        })?;
        let jail_gaps = wait_until_ready(&process.socket)?;
        debug!(
            pid = process.child.id(),
            ?jail_gaps,
            "started a mount's server"
        );
        let quota = self.quota.cloned();
        let supervise = move || process.supervise(&stream, quota.as_deref());
        let builder = thread::Builder::new().name("spacelet-mount".into());
        builder.spawn(supervise).map(drop)
    }
}

impl ServerProcess {
    /// Returns once the server has ended, or the stream has hung up.
    fn supervise(&self, stream: &UnixStream, quota: Option<&dyn MountQuota>) -> io::Result<()> {
        loop {
            let mut sources = [
                PollFd::new(stream, PollFlags::empty()),
                PollFd::new(&self.socket.0, PollFlags::IN),
            ];
            retry_on_intr(|| poll(&mut sources, None))?;
            if !sources[0].revents().is_empty() {
                return Ok(());
            }
            let Some(ReserveRequest { bytes, unlinked }) = receive(&self.socket.0)? else {
                return Ok(());
            };
            let granted = quota.is_some_and(|quota| quota.reserve(bytes, unlinked));
            self.socket.send(&ReserveResponse { granted })?;
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
