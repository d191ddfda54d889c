//! Carries one captured connection to the host, in [chunks](spacelet_protocol::chunk_header).

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};

use spacelet_protocol::{CHUNK_HEADER, MAX_CHUNK, NETWORK_PORT, chunk_header, chunk_length};

use super::counter::CounterGuard;
use super::threads::run_both;
use crate::sys;

/// Returns when both directions have ended. Drops `sending` as soon as the program has finished
/// sending.
pub fn forward(client: &TcpStream, host: &str, port: u16, sending: CounterGuard) -> io::Result<()> {
    let proxy = File::from(sys::connect_to_host(NETWORK_PORT)?);
    let destination = [&port.to_be_bytes(), host.as_bytes()].concat();
    (&proxy).write_all(&[&chunk_header(destination.len()), &destination[..]].concat())?;
    client.set_nodelay(true)?;
    run_both(
        || {
            send(client, &proxy);
            drop(sending);
        },
        || receive(&proxy, client).unwrap_or_else(|_| reset(client)),
    )
}

/// Resets the connection, so that the program can't mistake a truncated stream for a complete one.
pub fn reset(client: &TcpStream) {
    let _ = rustix::net::connect_unspec(client);
}

fn send(mut client: &TcpStream, mut proxy: &File) {
    let mut chunk = vec![0; CHUNK_HEADER + MAX_CHUNK];
    while let Ok(length) = client.read(&mut chunk[CHUNK_HEADER..]) {
        chunk[..CHUNK_HEADER].copy_from_slice(&chunk_header(length));
        if proxy.write_all(&chunk[..CHUNK_HEADER + length]).is_err() || length == 0 {
            return;
        }
    }
    let _ = rustix::net::shutdown(proxy, rustix::net::Shutdown::Both);
}

/// Fails if the host cut the stream short.
fn receive(mut proxy: &File, mut client: &TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; MAX_CHUNK];
    loop {
        let mut header = [0; CHUNK_HEADER];
        proxy.read_exact(&mut header)?;
        let mut left = chunk_length(header)?;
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
