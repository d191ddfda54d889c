//! How the VMM supplies host sockets to the vsock device.

use std::os::unix::net::UnixStream;

/// Supplies the host ends of the streams that the guest opens.
///
/// It is called with the device locked, often on a vCPU's thread, so it must be quick and must
/// not call back into the device.
pub trait Listener: Send + Sync {
    /// The guest connects to this host port. `None` refuses at once.
    fn accept(&self, port: u32) -> Option<UnixStream>;

    /// On restore, the new host end of a stream that the guest had opened to this host port. `None`
    /// resets the stream.
    fn reattach(&self, port: u32) -> Option<UnixStream>;
}
