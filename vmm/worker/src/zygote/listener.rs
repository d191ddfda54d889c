//! Accepts the vsock connections that a sandbox's guest makes to the host.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use spacelet_devices::Listener;
use spacelet_error::lock;
use spacelet_protocol::{CONTROL_PORT, NETWORK_PORT};

use crate::ipc::{BestEffort, MessageSocket};
use crate::messages::OutboundConnection;

pub(super) struct VsockListener {
    /// There is one control connection, which guest-init makes before any other code runs.
    pub(super) control: Mutex<Option<UnixStream>>,
    /// This socket doesn't block, so connections are refused while the supervisor is far behind.
    pub(super) outbound: MessageSocket,
}

impl Listener for VsockListener {
    fn accept(&self, port: u32) -> Option<UnixStream> {
        if port != NETWORK_PORT {
            return self.reattach(port);
        }
        let (ours, theirs) = UnixStream::pair().ok()?;
        let stream = BestEffort(Some(theirs.as_fd()));
        self.outbound.send(&OutboundConnection { stream }).ok()?;
        Some(ours)
    }

    fn reattach(&self, port: u32) -> Option<UnixStream> {
        lock(&self.control).take_if(|_| port == CONTROL_PORT)
    }
}
