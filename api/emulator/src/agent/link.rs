//! The Unix socket by which the command reaches the outer process. It takes one connection.

use std::io;
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread::{self, JoinHandle};

use crate::inside::LINK_SOCKET;
use crate::mux::BlockingChannel;
use crate::protocol::{User, relay_socket};

/// The thread that joins the socket to its channel.
pub struct LinkRelay(JoinHandle<io::Result<()>>);

impl LinkRelay {
    pub fn start(channel: BlockingChannel, user: &User) -> io::Result<Self> {
        let listener = UnixListener::bind(LINK_SOCKET)?;
        chown(LINK_SOCKET, Some(user.uid), Some(user.gid))?;
        Ok(Self(thread::spawn(move || {
            let (socket, _) = listener.accept()?;
            drop(listener);
            relay_socket(socket, channel)
        })))
    }

    /// Waits until all that the command wrote is sent. Call it once no process is left.
    pub fn finish(self) {
        // Ends the `accept`, in case the command never connected.
        _ = UnixStream::connect(LINK_SOCKET);
        _ = self.0.join();
    }
}
