//! One stream between a guest socket and a host socket.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use super::credit::{Credit, WINDOW};
use super::outbox::Outbox;
use super::packet::{HEADER_LEN, Header, Ports, op, shut};
use crate::Fault;
use crate::virtio::{Buffers, Chain};

/// The most packets that a stream sends in one turn, and fills with one system call.
const PACKETS_PER_TURN: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The host connects, and the guest has yet to be asked.
    Requesting,
    AwaitingResponse,
    /// The guest connects, and has yet to be answered.
    Responding,
    Open,
    /// The guest's socket is gone. The stream lasts until its backlog has reached the host.
    Closed,
}

pub struct Stream {
    pub ports: Ports,
    pub socket: UnixStream,
    pub made_by_guest: bool,
    pub phase: Phase,
    pub credit: Credit,
    /// Bytes from the guest for which the socket had no room.
    pub backlog: VecDeque<u8>,
    /// What the guest will no longer do, and how much of that was passed on to the socket.
    pub guest_shut: u32,
    guest_shut_passed: u32,
    /// What the host will no longer do, and how much of that was passed on to the guest.
    pub host_shut: u32,
    pub host_shut_passed: u32,
    /// The socket is watched for edges, so this holds until a read would block.
    pub readable: bool,
    pub hung_up: bool,
    /// Whether the last read filled its buffers, so that taking many at once is likely to pay.
    in_bulk: bool,
}

impl Stream {
    pub fn new(ports: Ports, socket: UnixStream, phase: Phase) -> Self {
        Self {
            ports,
            socket,
            made_by_guest: phase != Phase::Requesting,
            phase,
            credit: Credit::default(),
            backlog: VecDeque::new(),
            guest_shut: 0,
            guest_shut_passed: 0,
            host_shut: 0,
            host_shut_passed: 0,
            readable: true,
            hung_up: false,
            in_bulk: false,
        }
    }

    /// Acts on a packet from the guest, and returns the reset that answers it, if any.
    pub fn handle(&mut self, header: &Header, payload: &Buffers) -> Option<Header> {
        self.credit.learn(header);
        match (self.phase, header.op) {
            (_, op::RESET) => {
                self.phase = Phase::Closed;
                return None;
            }
            (Phase::AwaitingResponse, op::RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, op::DATA) if self.may_take(payload) => self.forward(payload),
            (Phase::Open, op::SHUTDOWN) => self.guest_shut |= header.flags & shut::BOTH,
            (Phase::Open, op::CREDIT_REQUEST) => self.credit.requested = true,
            // Linux sends one when a socket's buffer size is set, even before it is connected.
            (_, op::CREDIT_UPDATE) => {}
            _ => self.phase = Phase::Closed,
        }
        if self.guest_shut == shut::BOTH {
            self.phase = Phase::Closed;
        }
        (self.phase == Phase::Closed).then(|| header.refusal())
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
        let gone = self.write(&buffers);
        if gone < backlog.len() {
            backlog.drain(..gone);
            self.backlog = backlog;
        }
    }

    /// Draws the consequences of each side's shutdowns.
    pub fn pass_on_shutdowns(&mut self) {
        let held_back = if self.backlog.is_empty() {
            0
        } else {
            shut::SEND
        };
        let due = self.guest_shut & !self.guest_shut_passed & !held_back;
        for (flag, half) in [
            (shut::RECEIVE, Shutdown::Read),
            (shut::SEND, Shutdown::Write),
        ] {
            if due & flag != 0 {
                // It fails only if the other end is gone, which makes it needless.
                let _ = self.socket.shutdown(half);
            }
        }
        self.guest_shut_passed |= due;
        if self.hung_up && !self.carries_host_data() {
            self.host_shut = shut::BOTH;
        }
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Closed && self.backlog.is_empty()
    }

    /// Whether a turn could give the guest a packet.
    pub fn wants_turn(&self) -> bool {
        self.may_read() || self.control_op().is_some()
    }

    /// Sends data if it can, since that carries credit too, or else a control packet. Returns
    /// false for want of a buffer.
    pub fn take_turn(&mut self, outbox: &mut Outbox) -> Result<bool, Fault> {
        if self.may_read() {
            return self.send_data(outbox);
        }
        let Some(op) = self.control_op() else {
            return Ok(true);
        };
        let Some(buffer) = outbox.take()? else {
            return Ok(false);
        };
        let mut header = Header::new(self.ports, op);
        match op {
            op::REQUEST => self.phase = Phase::AwaitingResponse,
            op::RESPONSE => self.phase = Phase::Open,
            op::SHUTDOWN => {
                header.flags = self.host_shut;
                self.host_shut_passed = self.host_shut;
                // Linux answers only once its reader is done, which is nothing to wait for.
                if self.host_shut == shut::BOTH {
                    self.phase = Phase::Closed;
                }
            }
            _ => {}
        }
        self.credit.stamp(&mut header);
        outbox.deliver(&buffer, &header).map(|()| true)
    }

    fn may_take(&self, payload: &Buffers) -> bool {
        self.guest_shut & shut::SEND == 0 && self.backlog.len() + payload.len() <= WINDOW as usize
    }

    fn forward(&mut self, payload: &Buffers) {
        let gone = if self.backlog.is_empty() {
            self.write(payload)
        } else {
            0
        };
        if gone < payload.len() {
            let mut rest = vec![0; payload.len() - gone];
            payload.after(gone).copy_to(&mut rest);
            // Growing by doubling could overshoot the window.
            self.backlog
                .reserve_exact(WINDOW as usize - self.backlog.len());
            self.backlog.extend(rest);
        }
    }

    /// Returns how many bytes are gone: written, or dropped because the host no longer reads.
    fn write(&mut self, bytes: &Buffers) -> usize {
        let gone = match bytes.send(&self.socket) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(_) => {
                self.host_shut |= shut::RECEIVE;
                bytes.len()
            }
        };
        self.credit.count_forwarded(gone);
        gone
    }

    fn carries_host_data(&self) -> bool {
        self.host_shut & shut::SEND == 0 && self.guest_shut & shut::RECEIVE == 0
    }

    fn may_read(&self) -> bool {
        self.phase == Phase::Open
            && self.readable
            && self.carries_host_data()
            && self.credit.bytes() > 0
            && self.credit.packets() > 0
    }

    fn control_op(&self) -> Option<u16> {
        match self.phase {
            Phase::Requesting => Some(op::REQUEST),
            Phase::Responding => Some(op::RESPONSE),
            Phase::Open if self.host_shut != self.host_shut_passed => Some(op::SHUTDOWN),
            Phase::Open if self.credit.update_is_due() => Some(op::CREDIT_UPDATE),
            _ => None,
        }
    }

    fn send_data(&mut self, outbox: &mut Outbox) -> Result<bool, Fault> {
        let (buffers, space) = self.take_buffers(outbox)?;
        if buffers.is_empty() {
            return Ok(false);
        }
        let mut left = self.note_read(space.receive(&self.socket));
        self.in_bulk = left == space.len();
        for buffer in &buffers {
            let len = left.min(buffer.writable.len() - HEADER_LEN);
            if len == 0 {
                outbox.put_back();
                continue;
            }
            left -= len;
            let mut header = Header::new(self.ports, op::DATA);
            header.len = len as u32;
            self.credit.stamp(&mut header);
            outbox.deliver(buffer, &header)?;
        }
        Ok(true)
    }

    /// Takes the buffers for one read, and gathers as much of their payload space as credit allows.
    fn take_buffers<'a>(
        &self,
        outbox: &mut Outbox<'a>,
    ) -> Result<(Vec<Chain<'a>>, Buffers<'a>), Fault> {
        let packets = if self.in_bulk { PACKETS_PER_TURN } else { 1 };
        let packets = packets.min(self.credit.packets());
        let bytes = self.credit.bytes().min(WINDOW as usize);
        let (mut buffers, mut space) = (Vec::new(), Buffers::default());
        while buffers.len() < packets
            && space.len() < bytes
            && let Some(buffer) = outbox.take()?
        {
            space.push_part(
                &buffer.writable,
                HEADER_LEN..HEADER_LEN + bytes - space.len(),
            );
            buffers.push(buffer);
        }
        Ok((buffers, space))
    }

    fn note_read(&mut self, result: io::Result<usize>) -> usize {
        match result {
            Ok(0) => self.host_shut |= shut::SEND,
            Ok(count) => return count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(_) => self.host_shut = shut::BOTH,
        }
        0
    }
}
