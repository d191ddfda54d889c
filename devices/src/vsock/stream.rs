//! One stream between a guest socket and a host socket.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use super::credit::{Credit, WINDOW_SIZE};
use super::packet::{HEADER_LEN, Header, Ports, op, shutdown};
use super::receive_queue::ReceiveQueue;
use crate::DeviceError;
use crate::virtio::{Buffers, Chain};

/// The most packets that a stream sends before the next stream is served. One system call fills
/// them.
const MAX_PACKETS_PER_READ: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The host is connecting, and the request has yet to be sent to the guest.
    Requesting,
    /// The host is connecting, and the guest has yet to respond.
    AwaitingResponse,
    /// The guest is connecting, and the response has yet to be sent.
    Responding,
    Open,
    /// The guest's socket is gone. The stream lasts until its backlog has reached the host.
    Closed,
}

pub struct Stream {
    pub ports: Ports,
    pub socket: UnixStream,
    pub opened_by_guest: bool,
    pub phase: Phase,
    pub credit: Credit,
    /// Bytes from the guest for which the socket had no room.
    pub backlog: VecDeque<u8>,
    /// The guest's shutdown flags.
    pub guest_shutdown: u32,
    /// The guest's shutdown flags that have been applied to the socket.
    guest_shutdown_applied: u32,
    /// The host's shutdown flags.
    pub host_shutdown: u32,
    /// The host's shutdown flags that have been sent to the guest.
    pub host_shutdown_sent: u32,
    /// The socket's epoll events are edge-triggered, so this stays set until a read would block.
    pub readable: bool,
    pub hung_up: bool,
    /// Whether the last read filled its buffers, so that the next read should take many buffers.
    last_read_was_full: bool,
}

impl Stream {
    pub fn new(ports: Ports, socket: UnixStream, phase: Phase) -> Self {
        Self {
            ports,
            socket,
            opened_by_guest: phase != Phase::Requesting,
            phase,
            credit: Credit::default(),
            backlog: VecDeque::new(),
            guest_shutdown: 0,
            guest_shutdown_applied: 0,
            host_shutdown: 0,
            host_shutdown_sent: 0,
            readable: true,
            hung_up: false,
            last_read_was_full: false,
        }
    }

    /// Acts on a packet from the guest, and returns the reset that answers it, if any.
    pub fn handle(&mut self, header: &Header, payload: &Buffers) -> Option<Header> {
        self.credit.update_from_guest(header);
        match (self.phase, header.op) {
            (_, op::RESET) => {
                self.phase = Phase::Closed;
                return None;
            }
            (Phase::AwaitingResponse, op::RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, op::DATA) if self.can_accept(payload) => self.forward(payload),
            (Phase::Open, op::SHUTDOWN) => self.guest_shutdown |= header.flags & shutdown::BOTH,
            (Phase::Open, op::CREDIT_REQUEST) => self.credit.update_requested = true,
            // Linux sends one when a socket's buffer size is set, even before it is connected.
            (_, op::CREDIT_UPDATE) => {}
            _ => self.phase = Phase::Closed,
        }
        if self.guest_shutdown == shutdown::BOTH {
            self.phase = Phase::Closed;
        }
        if self.phase == Phase::Closed {
            Some(header.reset_reply())
        } else {
            None
        }
    }

    /// Writes as much of the backlog as the socket takes.
    pub fn flush(&mut self) {
        if self.backlog.is_empty() {
            return;
        }
        let mut backlog = std::mem::take(&mut self.backlog);
        let (front, back) = backlog.as_mut_slices();
        let mut buffers = Buffers::from(front);
        buffers.push(back.into());
        let consumed = self.write(&buffers);
        if consumed < backlog.len() {
            backlog.drain(..consumed);
            self.backlog = backlog;
        }
    }

    /// Applies the guest's shutdowns to the socket, `SEND` only once the backlog is written. Turns
    /// a hang-up into a full shutdown by the host, once no more host data can reach the guest.
    pub fn apply_shutdowns(&mut self) {
        let mut due = self.guest_shutdown & !self.guest_shutdown_applied;
        if !self.backlog.is_empty() {
            due &= !shutdown::SEND;
        }
        for (flag, half) in [
            (shutdown::RECEIVE, Shutdown::Read),
            (shutdown::SEND, Shutdown::Write),
        ] {
            if due & flag != 0 {
                // This fails only if the other end is gone, and then no shutdown is needed.
                let _ = self.socket.shutdown(half);
            }
        }
        self.guest_shutdown_applied |= due;
        if self.hung_up && !self.is_open_to_guest() {
            self.host_shutdown = shutdown::BOTH;
        }
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Closed && self.backlog.is_empty()
    }

    /// Whether the stream may have a packet for the guest.
    pub fn has_packet_to_send(&self) -> bool {
        self.may_read() || self.control_op().is_some()
    }

    /// Sends data if it can, since that carries credit too, or else a control packet. Returns
    /// false if the guest has offered no buffer.
    pub fn send_packets(&mut self, receive_queue: &mut ReceiveQueue) -> Result<bool, DeviceError> {
        if self.may_read() {
            return self.send_data(receive_queue);
        }
        let Some(op) = self.control_op() else {
            return Ok(true);
        };
        let Some(buffer) = receive_queue.pop()? else {
            return Ok(false);
        };
        let mut header = Header::new(self.ports, op);
        match op {
            op::REQUEST => self.phase = Phase::AwaitingResponse,
            op::RESPONSE => self.phase = Phase::Open,
            op::SHUTDOWN => {
                header.flags = self.host_shutdown;
                self.host_shutdown_sent = self.host_shutdown;
                // Linux answers only once its reader is done, so don't wait for the answer.
                if self.host_shutdown == shutdown::BOTH {
                    self.phase = Phase::Closed;
                }
            }
            _ => {}
        }
        self.credit.record_sent(&mut header);
        receive_queue.deliver(&buffer, &header).map(|()| true)
    }

    fn can_accept(&self, payload: &Buffers) -> bool {
        self.guest_shutdown & shutdown::SEND == 0
            && self.backlog.len() + payload.len() <= WINDOW_SIZE as usize
    }

    fn forward(&mut self, payload: &Buffers) {
        let consumed = if self.backlog.is_empty() {
            self.write(payload)
        } else {
            0
        };
        if consumed < payload.len() {
            let mut rest = vec![0; payload.len() - consumed];
            payload.after(consumed).copy_to(&mut rest);
            // Growing by doubling could overshoot the window.
            self.backlog
                .reserve_exact(WINDOW_SIZE as usize - self.backlog.len());
            self.backlog.extend(rest);
        }
    }

    /// Returns how many bytes were consumed: written, or dropped because the host no longer reads.
    fn write(&mut self, bytes: &Buffers) -> usize {
        let consumed = match bytes.send(&self.socket) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(_) => {
                self.host_shutdown |= shutdown::RECEIVE;
                bytes.len()
            }
        };
        self.credit.count_forwarded(consumed);
        consumed
    }

    fn is_open_to_guest(&self) -> bool {
        self.host_shutdown & shutdown::SEND == 0 && self.guest_shutdown & shutdown::RECEIVE == 0
    }

    fn may_read(&self) -> bool {
        self.phase == Phase::Open
            && self.readable
            && self.is_open_to_guest()
            && self.credit.available_bytes() > 0
            && self.credit.available_packets() > 0
    }

    fn control_op(&self) -> Option<u16> {
        match self.phase {
            Phase::Requesting => Some(op::REQUEST),
            Phase::Responding => Some(op::RESPONSE),
            Phase::Open if self.host_shutdown != self.host_shutdown_sent => Some(op::SHUTDOWN),
            Phase::Open if self.credit.update_is_due() => Some(op::CREDIT_UPDATE),
            _ => None,
        }
    }

    fn send_data(&mut self, receive_queue: &mut ReceiveQueue) -> Result<bool, DeviceError> {
        let (buffers, space) = self.take_buffers(receive_queue)?;
        if buffers.is_empty() {
            return Ok(false);
        }
        let mut left = self.handle_read_result(space.receive(&self.socket));
        self.last_read_was_full = left == space.len();
        for buffer in &buffers {
            let len = left.min(buffer.writable.len() - HEADER_LEN);
            if len == 0 {
                receive_queue.undo_pop();
                continue;
            }
            left -= len;
            let mut header = Header::new(self.ports, op::DATA);
            header.len = len as u32;
            self.credit.record_sent(&mut header);
            receive_queue.deliver(buffer, &header)?;
        }
        Ok(true)
    }

    /// Takes the buffers for one read, and gathers as much of their payload space as credit allows.
    fn take_buffers<'a>(
        &self,
        receive_queue: &mut ReceiveQueue<'a>,
    ) -> Result<(Vec<Chain<'a>>, Buffers<'a>), DeviceError> {
        let batch = if self.last_read_was_full {
            MAX_PACKETS_PER_READ
        } else {
            1
        };
        let packets = batch.min(self.credit.available_packets());
        let bytes = self.credit.available_bytes().min(WINDOW_SIZE as usize);
        let mut buffers = Vec::new();
        let mut space = Buffers::default();
        while buffers.len() < packets
            && space.len() < bytes
            && let Some(buffer) = receive_queue.pop()?
        {
            space.push_part(
                &buffer.writable,
                HEADER_LEN..HEADER_LEN + bytes - space.len(),
            );
            buffers.push(buffer);
        }
        Ok((buffers, space))
    }

    /// Updates the stream from the result of a read, and returns how many bytes were read.
    fn handle_read_result(&mut self, result: io::Result<usize>) -> usize {
        match result {
            Ok(0) => self.host_shutdown |= shutdown::SEND,
            Ok(count) => return count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(_) => self.host_shutdown = shutdown::BOTH,
        }
        0
    }
}
