//! The host's vsock ports, as a sandbox's guest finds them.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use spacelet_devices::Listener;
use spacelet_error::lock;

use super::seed::Seed;
use crate::link::Link;
use crate::messages::Connection;

pub(super) struct Ports {
    control_port: u32,
    /// There is one control connection, which guest-init makes before any other code runs.
    control: Mutex<Option<UnixStream>>,
    network_port: u32,
    /// It doesn't block, so while the supervisor is far behind, connections are refused.
    supervisor: Link,
}

impl Ports {
    pub(super) fn new(seed: &Seed, control: UnixStream, supervisor: Link) -> Self {
        Self {
            control_port: seed.control_port,
            control: Mutex::new(Some(control)),
            network_port: seed.network_port,
            supervisor,
        }
    }
}

impl Listener for Ports {
    fn accept(&self, port: u32) -> Option<UnixStream> {
        if port != self.network_port {
            return self.reattach(port);
        }
        let (ours, theirs) = UnixStream::pair().ok()?;
        self.supervisor
            .send(&Connection::Outbound, &[theirs.as_fd()])
            .ok()?;
        Some(ours)
    }

    fn reattach(&self, port: u32) -> Option<UnixStream> {
        lock(&self.control).take_if(|_| port == self.control_port)
    }
}
