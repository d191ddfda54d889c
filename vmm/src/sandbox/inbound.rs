//! Opens a stream to a port on which the guest listens.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use spacelet_error::{During, Result};
use spacelet_protocol::{Failure, INBOUND_PORT};
use spacelet_worker::supervisor::Worker;

use super::call::guest_error;
use super::timeouts::GUEST_TIMEOUT;

pub(super) fn connect(worker: &Worker, port: u16) -> Result<UnixStream> {
    let action = format!("connect to port {port} of the sandbox");
    match handshake(worker, port) {
        Ok((stream, 0)) => Ok(stream),
        Ok((_, errno)) => {
            let cause = io::Error::from_raw_os_error(errno.into());
            Err(guest_error(Failure {
                errno: errno.into(),
                message: format!("cannot connect to port {port}: {cause}"),
            }))
        }
        Err(error) => worker.check_alive().and(Err(error).during(action)),
    }
}

/// Returns the stream, and the guest's error number or zero.
fn handshake(worker: &Worker, port: u16) -> io::Result<(UnixStream, u8)> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.write_all(&port.to_be_bytes())?;
    worker.connect(INBOUND_PORT, theirs)?;
    let mut errno = [0];
    ours.set_read_timeout(Some(GUEST_TIMEOUT))?;
    ours.read_exact(&mut errno)?;
    ours.set_read_timeout(None)?;
    Ok((ours, errno[0]))
}
