//! Framing: a little-endian `u32` length, then that many bytes of postcard.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame body that either side accepts.
pub const MAX_FRAME: usize = 1 << 20;

const HEADER: usize = size_of::<u32>();
const MIN_READ: usize = 1024;

/// Appends `message` to `out` as one frame.
pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    postcard::to_io(message, &mut *out).map_err(io::Error::other)?;
    let length = out.len() - start - HEADER;
    if length > MAX_FRAME {
        out.truncate(start);
        return Err(too_long(io::ErrorKind::InvalidInput, length));
    }
    out[start..start + HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(())
}

fn too_long(kind: io::ErrorKind, length: usize) -> io::Error {
    let message = format!("a message of {length} bytes is over the limit of {MAX_FRAME}");
    io::Error::new(kind, message)
}

/// Splits a byte stream into messages, however the bytes arrive.
#[derive(Debug, Default)]
pub struct FrameReader {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    bytes_read: usize,
}

impl FrameReader {
    /// Takes the next message if all of it has arrived.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some(length) = self.next_length()? else {
            return Ok(None);
        };
        let Some(body) = self.buffer[self.start..self.end].get(HEADER..HEADER + length) else {
            return Ok(None);
        };
        self.start += HEADER + length;
        postcard::from_bytes(body)
            .map(Some)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }

    /// Reads once from `source`, after [`take`](Self::take) gave `None`. Zero means the end.
    pub fn fill(&mut self, mut source: impl Read) -> io::Result<usize> {
        let wanted = self.next_length()?.unwrap_or(0) + MIN_READ;
        self.buffer.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;
        if self.buffer.len() < wanted {
            self.buffer.resize(wanted, 0);
        }
        let count = source.read(&mut self.buffer[self.end..])?;
        self.end += count;
        self.bytes_read = self.bytes_read.saturating_add(count);
        Ok(count)
    }

    /// Reads from `source` until a message is whole. After `WouldBlock`, it can be called again.
    pub fn read<T: DeserializeOwned>(&mut self, mut source: impl Read) -> io::Result<T> {
        loop {
            if let Some(message) = self.take()? {
                return Ok(message);
            }
            match self.fill(&mut source) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
    }

    /// How many bytes have been read in all.
    pub fn bytes_read(&self) -> usize {
        self.bytes_read
    }

    fn next_length(&self) -> io::Result<Option<usize>> {
        let Some(header) = self.buffer[self.start..self.end].first_chunk() else {
            return Ok(None);
        };
        match u32::from_le_bytes(*header) as usize {
            length if length > MAX_FRAME => Err(too_long(io::ErrorKind::InvalidData, length)),
            length => Ok(Some(length)),
        }
    }
}
