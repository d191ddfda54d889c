//! Carries one captured connection to the host, in [pieces](spacelet_protocol::piece_header).

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};

use spacelet_protocol::{CHUNK, NETWORK_PORT, PIECE_HEADER, piece_header, piece_length};

use super::relay::both_at_once;
use crate::sys;

/// Returns when both directions have ended, having dropped `sending` when the program's did.
pub fn carry(client: &TcpStream, host: &str, port: u16, sending: impl Send) -> io::Result<()> {
    let proxy = File::from(sys::connect_to_host(NETWORK_PORT)?);
    let destination = [&port.to_be_bytes(), host.as_bytes()].concat();
    (&proxy).write_all(&[&piece_header(destination.len()), &destination[..]].concat())?;
    client.set_nodelay(true)?;
    both_at_once(
        || {
            send(client, &proxy);
            drop(sending);
        },
        || receive(&proxy, client).unwrap_or_else(|_| reset(client)),
    )
}

/// Makes the program's next call fail, so that it can't take what it has read for the whole.
pub fn reset(client: &TcpStream) {
    let _ = rustix::net::connect_unspec(client);
}

fn send(mut client: &TcpStream, mut proxy: &File) {
    let mut piece = vec![0; PIECE_HEADER + CHUNK];
    while let Ok(length) = client.read(&mut piece[PIECE_HEADER..]) {
        piece[..PIECE_HEADER].copy_from_slice(&piece_header(length));
        if proxy.write_all(&piece[..PIECE_HEADER + length]).is_err() || length == 0 {
            return;
        }
    }
    let _ = rustix::net::shutdown(proxy, rustix::net::Shutdown::Both);
}

/// Fails if the host cut the stream short.
fn receive(mut proxy: &File, mut client: &TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        let mut header = [0; PIECE_HEADER];
        proxy.read_exact(&mut header)?;
        let mut left = piece_length(header)?;
        if left == 0 {
            let _ = client.shutdown(Shutdown::Write);
            return Ok(());
        }
        while left > 0 {
            let count @ 1.. = proxy.read(&mut buffer[..left])? else {
                return Err(io::ErrorKind::UnexpectedEof.into());
            };
            // The program has gone, but what it sent before may still be on its way out.
            if client.write_all(&buffer[..count]).is_err() {
                return Ok(());
            }
            left -= count;
        }
    }
}
