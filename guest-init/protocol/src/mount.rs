//! The stream of a mount, between guest-init and the process that serves the host's folder.
//!
//! It carries FUSE's own messages, each of which starts with its length. guest-init answers the
//! kernel's `FUSE_INIT` itself. The [requests](request) and [notices](notice) of this module are
//! framed as FUSE's are, with numbers that FUSE doesn't use.

use std::io::{self, ErrorKind, Read};

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The most bytes that one request reads or writes.
pub const MAX_DATA: usize = 1 << 20;
/// The longest of FUSE's own messages.
pub const MAX_MESSAGE: usize = MAX_DATA + 4096;
/// The longest state of a server.
pub const MAX_STATE: usize = 32 << 20;
/// The longest message that holds a state.
pub const MAX_STATE_MESSAGE: usize = MAX_STATE + 4096;
/// The size of `fuse_in_header`.
pub const REQUEST_HEADER_BYTES: usize = 40;
/// The size of `fuse_out_header`.
pub const REPLY_HEADER_BYTES: usize = 16;
/// The node of the mounted folder itself.
pub const ROOT_NODE: u64 = 1;

/// The opcodes of guest-init's own requests.
pub mod request {
    /// The first request, with a [`Hello`](super::Hello) in postcard. It has no answer.
    pub const HELLO: i32 = 0x1_0000;
    /// Asks for the invalidations for all changes so far. Answered with `SYNCED`.
    pub const SYNC: i32 = 0x1_0001;
    /// Asks for the server's state, before the guest is copied. Answered with `SAVED`.
    pub const SAVE: i32 = 0x1_0002;
}

/// The codes of the server's own notices. FUSE's notices have the id 0, and so do these, unless
/// they answer a request.
pub mod notice {
    /// The server's first message. guest-init sends nothing before it.
    pub const READY: i32 = 0x1_0000;
    /// Has the guest drop all that it caches of the mount and isn't using.
    pub const DROP_CACHES: i32 = 0x1_0001;
    /// Follows the invalidations that `SYNC` asked for.
    pub const SYNCED: i32 = 0x1_0002;
    /// Its body is the state, which only servers understand.
    pub const SAVED: i32 = 0x1_0003;
    /// Has the guest list the folder whose path in the mount is the body, and so cache its entries.
    pub const PREFETCH: i32 = 0x1_0004;
}

/// What a server needs to know of its guest.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The user who is shown as the owner of every file.
    pub uid: u32,
    /// The group that is shown as the owner of every file.
    pub gid: u32,
    /// Where the ids of new nodes and handles start. It is above all that earlier servers gave out.
    pub first_id: u64,
    /// What the previous server saved, or nothing.
    pub state: Bytes,
}

impl Hello {
    /// The whole request.
    pub fn to_request(&self) -> io::Result<Vec<u8>> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        Ok(new_request(request::HELLO, 0, &body))
    }
}

/// The fields with which both requests and replies start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// A request's opcode, a reply's negated error number, or a notice's code.
    pub code: i32,
    /// The id of the request.
    pub id: u64,
}

impl Header {
    /// The header of a message from [`read_message`], or from the kernel.
    pub fn of(message: &[u8]) -> io::Result<Self> {
        let [_, _, _, _, a, b, c, d, id @ ..] = *message
            .first_chunk::<REPLY_HEADER_BYTES>()
            .ok_or(ErrorKind::InvalidData)?;
        Ok(Self {
            code: i32::from_le_bytes([a, b, c, d]),
            id: u64::from_le_bytes(id),
        })
    }

    /// This header, for a message with `body_length` more bytes.
    pub fn encode(self, body_length: usize) -> [u8; REPLY_HEADER_BYTES] {
        let mut bytes = [0; REPLY_HEADER_BYTES];
        bytes[..4].copy_from_slice(&((REPLY_HEADER_BYTES + body_length) as u32).to_le_bytes());
        bytes[4..8].copy_from_slice(&self.code.to_le_bytes());
        bytes[8..].copy_from_slice(&self.id.to_le_bytes());
        bytes
    }
}

/// A reply, or a notice.
pub fn new_reply(code: i32, id: u64, body: &[u8]) -> Vec<u8> {
    [&Header { code, id }.encode(body.len()), body].concat()
}

/// A request that names no node and no user.
pub fn new_request(opcode: i32, id: u64, body: &[u8]) -> Vec<u8> {
    let rest_of_header = [0; REQUEST_HEADER_BYTES - REPLY_HEADER_BYTES];
    new_reply(opcode, id, &[&rest_of_header, body].concat())
}

/// FUSE's notice that a node's attributes and contents may have changed.
pub fn invalidate_node(node: u64) -> Vec<u8> {
    const NOTIFY_INVAL_INODE: i32 = 2;
    let whole_file = [0; 16];
    let body = [&node.to_le_bytes()[..], &whole_file].concat();
    new_reply(NOTIFY_INVAL_INODE, 0, &body)
}

/// FUSE's notice that a name must be looked up again. A folder that is in use stays usable.
pub fn expire_entry(parent: u64, name: &[u8]) -> Vec<u8> {
    const NOTIFY_INVAL_ENTRY: i32 = 3;
    const EXPIRE_ONLY: u32 = 1;
    let fields: [&[u8]; 5] = [
        &parent.to_le_bytes(),
        &(name.len() as u32).to_le_bytes(),
        &EXPIRE_ONLY.to_le_bytes(),
        name,
        &[0],
    ];
    new_reply(NOTIFY_INVAL_ENTRY, 0, &fields.concat())
}

/// Reads one message of at most `max_length` bytes into `buffer`, which grows as needed.
pub fn read_message(
    mut stream: impl Read,
    buffer: &mut Vec<u8>,
    max_length: usize,
) -> io::Result<&mut [u8]> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix)?;
    let length = u32::from_le_bytes(prefix) as usize;
    if !(REPLY_HEADER_BYTES..=max_length).contains(&length) {
        return Err(ErrorKind::InvalidData.into());
    }
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    buffer[..4].copy_from_slice(&prefix);
    stream.read_exact(&mut buffer[4..length])?;
    Ok(&mut buffer[..length])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Saved sandboxes hold a guest-init that sends these bytes.
    #[test]
    fn a_hello_keeps_its_bytes() {
        let hello = Hello {
            uid: 1,
            gid: 2,
            first_id: 3,
            state: Bytes::from(*b"s"),
        };
        let expected = [
            &[45, 0, 0, 0, 0, 0, 1, 0][..],
            &[0; 32],
            &[1, 2, 3, 1, b's'],
        ];
        assert_eq!(hello.to_request().unwrap(), expected.concat());
    }

    #[test]
    fn a_length_outside_the_limits_is_refused_before_it_is_read() {
        for length in [0, 15, 101, u32::MAX] {
            let error = read_message(&length.to_le_bytes()[..], &mut Vec::new(), 100).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    }
}
