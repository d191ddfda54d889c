//! The streams that carry network connections.
//!
//! For an outbound connection the guest opens a stream to [`NETWORK_PORT`]. Each direction is a
//! series of chunks: a header, then that many bytes. An empty chunk is a clean end, so a stream
//! that ends without one was reset. The guest's first chunk is the destination: a big-endian
//! port, then a name or an address as text.
//!
//! For an inbound connection the host opens a stream to [`INBOUND_PORT`] and sends a big-endian port.
//! The guest answers with one byte, an error number or zero, and plain bytes follow.

use std::io;

use crate::MAX_CHUNK;

/// The host's vsock port for outbound connections.
pub const NETWORK_PORT: u32 = 2;
/// The guest's vsock port for inbound connections.
pub const INBOUND_PORT: u32 = 2;
/// The length of a chunk's header.
pub const CHUNK_HEADER: usize = 4;

/// The header for a chunk of `length` bytes, at most [`MAX_CHUNK`].
pub fn chunk_header(length: usize) -> [u8; CHUNK_HEADER] {
    (length as u32).to_le_bytes()
}

/// The length of the chunk that follows `header`.
pub fn chunk_length(header: [u8; CHUNK_HEADER]) -> io::Result<usize> {
    match u32::from_le_bytes(header) as usize {
        length @ ..=MAX_CHUNK => Ok(length),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
