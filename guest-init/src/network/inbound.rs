//! Joins a stream from the host to a port on which a program listens.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::AsFd;

use rustix::net::{Shutdown, shutdown};
use spacelet_protocol::MAX_CHUNK;

use super::counter::CounterGuard;
use super::threads::run_both;

/// Drops `sending` when all that the program sent has gone to the host.
pub fn forward(mut host: &File, sending: CounterGuard) -> io::Result<()> {
    let mut port = [0; 2];
    host.read_exact(&mut port)?;
    let port = u16::from_be_bytes(port);
    let addresses: [SocketAddr; 2] = [
        (Ipv4Addr::LOCALHOST, port).into(),
        (Ipv6Addr::LOCALHOST, port).into(),
    ];
    let server = TcpStream::connect(&addresses[..]);
    let errno = match &server {
        Ok(_) => 0,
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    };
    host.write_all(&[errno as u8])?;
    let server = server?;
    server.set_nodelay(true)?;
    run_both(
        || copy(host, &server),
        || {
            copy(&server, host);
            drop(sending);
        },
    )
}

/// Copies one direction to its end, and passes on a half-close.
fn copy(mut from: impl Read, mut to: impl Write + AsFd) {
    let mut buffer = vec![0; MAX_CHUNK];
    let ending = loop {
        match from.read(&mut buffer) {
            Ok(0) => break Shutdown::Write,
            Ok(count) if to.write_all(&buffer[..count]).is_ok() => {}
            // No shutdown here: the other direction must still deliver what `to` sent before it
            // closed.
            Ok(_) => return,
            Err(_) => break Shutdown::Both,
        }
    };
    let _ = shutdown(to, ending);
}
