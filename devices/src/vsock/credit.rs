//! A stream's flow control. All byte counters wrap at 4 GiB.

use std::collections::VecDeque;

use super::packet::Header;

/// How many of a stream's bytes the device holds for a host end that is slow to read.
pub const WINDOW_SIZE: u32 = 128 << 10;

/// Linux charges each unread packet `SKB_TRUESIZE(0)` against the socket's buffer size, apart from
/// its payload, and resets the stream once the charges exceed that size. This is above the charge
/// on any architecture.
const PACKET_OVERHEAD: u32 = 1024;
pub const MAX_UNREAD_PACKETS: usize = 1024;

#[derive(Default)]
pub struct Credit {
    /// The size of the guest's receive buffer.
    pub guest_window: u32,
    /// Bytes sent to the guest.
    pub sent: u32,
    /// Bytes that the guest says it has read.
    pub guest_read: u32,
    /// For each packet that the guest hasn't wholly read, the value of `sent` after it.
    pub unread_packets: VecDeque<u32>,
    /// Bytes from the guest that have left the device.
    pub forwarded: u32,
    /// The value of `forwarded` that was last sent to the guest.
    pub announced: u32,
    /// Whether the guest has asked for a credit update.
    pub update_requested: bool,
}

impl Credit {
    /// Records the credit that every packet from the guest carries.
    pub fn update_from_guest(&mut self, header: &Header) {
        self.guest_window = header.buf_alloc;
        self.guest_read = header.fwd_cnt;
        let unread = self.unread_bytes();
        let is_read = |end: &mut u32| self.sent.wrapping_sub(*end) >= unread;
        while self.unread_packets.pop_front_if(is_read).is_some() {}
    }

    /// Counts a packet as sent to the guest, and writes the device's credit into its header.
    pub fn record_sent(&mut self, header: &mut Header) {
        if header.len > 0 {
            self.sent = self.sent.wrapping_add(header.len);
            self.unread_packets.push_back(self.sent);
        }
        header.buf_alloc = WINDOW_SIZE;
        header.fwd_cnt = self.forwarded;
        self.announced = self.forwarded;
        self.update_requested = false;
    }

    pub fn count_forwarded(&mut self, bytes: usize) {
        self.forwarded = self.forwarded.wrapping_add(bytes as u32);
    }

    /// How many more bytes the guest has room for.
    pub fn available_bytes(&self) -> usize {
        self.guest_window.saturating_sub(self.unread_bytes()) as usize
    }

    /// How many more data packets the guest has room for. Linux sends an update whenever its
    /// reader has emptied the socket, so running out stalls nothing.
    pub fn available_packets(&self) -> usize {
        let limit = (self.guest_window / PACKET_OVERHEAD) as usize;
        limit
            .clamp(1, MAX_UNREAD_PACKETS)
            .saturating_sub(self.unread_packets.len())
    }

    /// Whether the guest needs a packet just for its credit. Linux caps its credit at the size of
    /// its own buffer, so the smaller window decides.
    pub fn update_is_due(&self) -> bool {
        let window = WINDOW_SIZE.min(self.guest_window);
        self.update_requested || self.forwarded.wrapping_sub(self.announced) >= (window / 2).max(1)
    }

    fn unread_bytes(&self) -> u32 {
        self.sent.wrapping_sub(self.guest_read)
    }
}
