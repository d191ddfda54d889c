//! Messages on a byte stream: a little-endian `u32` length, then that many bytes of postcard.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the longest command line and environment that Linux accepts.
const MAX_MESSAGE_BYTES: usize = 8 << 20;

/// Encodes a message, with its length before it.
pub fn encode_frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = check_length(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub fn write_frame(mut sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    sink.write_all(&encode_frame(message)?)
}

/// Blocks until it has read one message that [`encode_frame`] made.
pub fn read_frame<T: DeserializeOwned>(mut source: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    source.read_exact(&mut length)?;
    let mut body = vec![0; check_length(u32::from_le_bytes(length) as usize)?];
    source.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

pub fn check_length(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other(format!(
            "a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}"
        )));
    }
    Ok(length)
}
