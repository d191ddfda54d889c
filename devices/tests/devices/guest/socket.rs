//! Vsock packets, and a guest socket that tracks credit as Linux 6.12 does.

use std::collections::VecDeque;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;
pub const HEADER_LEN: usize = 44;
pub const MAX_PAYLOAD: usize = 64 << 10;

/// `SKB_TRUESIZE(0)` on x86-64.
const PACKET_OVERHEAD: usize = 576;

#[derive(Clone, Debug, Default)]
pub struct Packet {
    pub host_cid: u64,
    pub host_port: u32,
    pub guest_port: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        let fields = [
            (3, 8),
            (self.host_cid, 8),
            (self.guest_port.into(), 4),
            (self.host_port.into(), 4),
            (self.payload.len() as u64, 4),
            (self.kind.into(), 2),
            (self.op.into(), 2),
            (self.flags.into(), 4),
            (self.buf_alloc.into(), 4),
            (self.fwd_cnt.into(), 4),
        ];
        let header = fields.map(|(value, len)| value.to_le_bytes()[..len].to_vec());
        [&header.concat(), &self.payload[..]].concat()
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let field = |at: usize, len: usize| {
            let mut value = [0; 8];
            value[..len].copy_from_slice(&bytes[at..at + len]);
            u64::from_le_bytes(value)
        };
        assert_eq!(field(8, 8), 3, "the guest's CID");
        assert_eq!(field(24, 4) as usize, bytes.len() - HEADER_LEN);
        Self {
            host_cid: field(0, 8),
            host_port: field(16, 4) as u32,
            guest_port: field(20, 4) as u32,
            kind: field(28, 2) as u16,
            op: field(30, 2) as u16,
            flags: field(32, 4) as u32,
            buf_alloc: field(36, 4) as u32,
            fwd_cnt: field(40, 4) as u32,
            payload: bytes[HEADER_LEN..].to_vec(),
        }
    }
}

#[derive(Default)]
pub struct Socket {
    pub host_port: u32,
    pub guest_port: u32,
    pub window: u32,
    pub connected: bool,
    pub reset: bool,
    pub host_shut: u32,
    pub sent: u32,
    pub host_window: u32,
    pub host_forwarded: u32,
    pub read: u32,
    pub announced: u32,
    pub unread: VecDeque<Vec<u8>>,
}

impl Socket {
    pub fn packet(&mut self, op: u16, payload: &[u8]) -> Packet {
        self.announced = self.read;
        self.sent = self.sent.wrapping_add(payload.len() as u32);
        Packet {
            host_cid: 2,
            host_port: self.host_port,
            guest_port: self.guest_port,
            kind: 1,
            op,
            flags: 0,
            buf_alloc: self.window,
            fwd_cnt: self.read,
            payload: payload.to_vec(),
        }
    }

    pub fn credit(&self) -> usize {
        let in_flight = self.sent.wrapping_sub(self.host_forwarded);
        self.host_window.min(self.window).saturating_sub(in_flight) as usize
    }

    pub fn receive(&mut self, packet: Packet) {
        self.host_window = packet.buf_alloc;
        self.host_forwarded = packet.fwd_cnt;
        match packet.op {
            RESPONSE => self.connected = true,
            RESET => self.reset = true,
            SHUTDOWN => self.host_shut |= packet.flags,
            CREDIT_UPDATE => {}
            DATA => self.enqueue(packet.payload),
            op => panic!("operation {op} on an open socket"),
        }
    }

    /// Reads up to `count` whole packets, and tells whether Linux would now update its credit.
    pub fn read_packets(&mut self, count: usize) -> (Vec<u8>, bool) {
        let packets = self.unread.drain(..count.min(self.unread.len()));
        let bytes = packets.collect::<Vec<_>>().concat();
        self.read = self.read.wrapping_add(bytes.len() as u32);
        let unannounced = self.read.wrapping_sub(self.announced);
        let short = (self.window.wrapping_sub(unannounced) as usize) < MAX_PAYLOAD;
        (bytes, unannounced != 0 && (short || self.unread.is_empty()))
    }

    fn enqueue(&mut self, payload: Vec<u8>) {
        assert!(self.connected && !payload.is_empty() && self.host_shut & NO_SEND == 0);
        self.unread.push_back(payload);
        let window = self.window as usize;
        let bytes: usize = self.unread.iter().map(Vec::len).sum();
        assert!(bytes <= window, "the device overdrew its credit");
        let charge = self.unread.len() * PACKET_OVERHEAD;
        assert!(charge <= window, "Linux resets: too many packets");
    }
}
