//! The header of a vsock packet.

use crate::DeviceError;
use crate::virtio::Buffers;

pub const HOST_CID: u64 = 2;
pub const GUEST_CID: u64 = 3;
pub const HEADER_LEN: usize = 44;
pub const TYPE_STREAM: u16 = 1;

/// What a packet does.
pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// The flags of a shutdown: what its sender will no longer do.
pub mod shutdown {
    pub const RECEIVE: u32 = 1;
    pub const SEND: u32 = 2;
    pub const BOTH: u32 = RECEIVE | SEND;
}

/// The two ports that name a stream.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

impl Ports {
    /// The stream's epoll token.
    pub fn token(self) -> u64 {
        u64::from(self.host) << 32 | u64::from(self.guest)
    }

    pub fn from_token(token: u64) -> Self {
        Self {
            host: (token >> 32) as u32,
            guest: token as u32,
        }
    }
}

/// A header in either direction, with its addresses named host and guest rather than source and
/// destination.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub host_cid: u64,
    pub guest_cid: u64,
    pub ports: Ports,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}

impl Header {
    pub fn new(ports: Ports, op: u16) -> Self {
        Self {
            host_cid: HOST_CID,
            guest_cid: GUEST_CID,
            ports,
            kind: TYPE_STREAM,
            op,
            ..Self::default()
        }
    }

    /// The reset that answers this packet, from whichever address it was sent to.
    pub fn reset_reply(&self) -> Self {
        Self {
            host_cid: self.host_cid,
            kind: self.kind,
            ..Self::new(self.ports, op::RESET)
        }
    }

    /// Splits a packet from the guest into its header and payload.
    pub fn parse<'a>(packet: &Buffers<'a>) -> Result<(Self, Buffers<'a>), DeviceError> {
        let bytes = packet.header::<HEADER_LEN>().ok_or(DeviceError::Request(
            "a vsock packet without a whole header",
        ))?;
        let header = Self {
            guest_cid: u64::from_le_bytes(field(&bytes, 0)),
            host_cid: u64::from_le_bytes(field(&bytes, 8)),
            ports: Ports {
                guest: u32::from_le_bytes(field(&bytes, 16)),
                host: u32::from_le_bytes(field(&bytes, 20)),
            },
            len: u32::from_le_bytes(field(&bytes, 24)),
            kind: u16::from_le_bytes(field(&bytes, 28)),
            op: u16::from_le_bytes(field(&bytes, 30)),
            flags: u32::from_le_bytes(field(&bytes, 32)),
            buf_alloc: u32::from_le_bytes(field(&bytes, 36)),
            fwd_cnt: u32::from_le_bytes(field(&bytes, 40)),
        };
        let end = HEADER_LEN + header.len as usize;
        if end > packet.len() {
            return Err(DeviceError::Request(
                "a vsock packet shorter than its header says",
            ));
        }
        Ok((header, packet.part(HEADER_LEN..end)))
    }

    /// Writes the header at the start of a packet for the guest.
    pub fn write(&self, packet: &Buffers) {
        let fields: [&[u8]; 10] = [
            &self.host_cid.to_le_bytes(),
            &self.guest_cid.to_le_bytes(),
            &self.ports.host.to_le_bytes(),
            &self.ports.guest.to_le_bytes(),
            &self.len.to_le_bytes(),
            &self.kind.to_le_bytes(),
            &self.op.to_le_bytes(),
            &self.flags.to_le_bytes(),
            &self.buf_alloc.to_le_bytes(),
            &self.fwd_cnt.to_le_bytes(),
        ];
        packet.copy_from(&fields.concat());
    }
}

fn field<const N: usize>(header: &[u8; HEADER_LEN], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| header[offset + index])
}
