//! The stored form of the vsock device.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::credit::{Credit, MAX_UNREAD_PACKETS, WINDOW};
use super::packet::{Header, Ports, op, shut};
use super::stream::{Phase, Stream};
use super::switch::{MAX_REFUSALS, MAX_STREAMS, Switch};
use crate::Fault;
use crate::virtio::TransportState;

/// A saved [`Vsock`](super::Vsock).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VsockState {
    pub(super) transport: TransportState,
    next_host_port: u32,
    /// Those that were waiting, and one for each host-made stream.
    resets: Vec<ResetState>,
    /// The streams that the guest made.
    streams: Vec<StreamState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct ResetState {
    host_cid: u64,
    host_port: u32,
    guest_port: u32,
    kind: u16,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum PhaseState {
    Responding,
    Open,
    Closed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct StreamState {
    host_port: u32,
    guest_port: u32,
    phase: PhaseState,
    guest_shut: u32,
    /// Only what the guest knows of: the rest belongs to the old host end.
    host_shut: u32,
    guest_window: u32,
    sent: u32,
    guest_read: u32,
    unread_packets: Vec<u32>,
    forwarded: u32,
    announced: u32,
    credit_requested: bool,
    #[serde(with = "serde_bytes")]
    backlog: Vec<u8>,
}

impl VsockState {
    pub(super) fn new(transport: TransportState, switch: &Switch) -> Self {
        let (kept, lost): (Vec<_>, Vec<_>) = switch.streams().partition(|s| s.made_by_guest);
        let lost = lost.iter().map(|lost| Header::new(lost.ports, op::RESET));
        let resets = switch.resets.iter().copied().chain(lost);
        Self {
            transport,
            next_host_port: switch.next_host_port,
            resets: resets.map(ResetState::of).collect(),
            streams: kept.into_iter().map(StreamState::of).collect(),
        }
    }

    /// Fills an empty switch. Its listener hears nothing of a state that is invalid.
    pub(super) fn fill(&self, switch: &mut Switch) -> Result<(), Fault> {
        if !self.is_valid() {
            return Err(Fault::state("its vsock streams break the device's limits"));
        }
        switch.next_host_port = self.next_host_port;
        (switch.resets).extend(self.resets.iter().map(ResetState::header));
        for stream in &self.streams {
            match switch.listener().reattach(stream.host_port) {
                Some(socket) => switch.add(stream.attach(socket))?,
                None => (switch.resets).push_back(Header::new(stream.ports(), op::RESET)),
            }
        }
        Ok(())
    }

    fn is_valid(&self) -> bool {
        let mut seen = BTreeSet::new();
        self.streams.len() <= MAX_STREAMS
            && self.streams.len() + self.resets.len() <= MAX_STREAMS + MAX_REFUSALS
            && self.streams.iter().all(|stream| {
                seen.insert(stream.ports())
                    && (stream.guest_shut | stream.host_shut) & !shut::BOTH == 0
                    && stream.unread_packets.len() <= MAX_UNREAD_PACKETS
                    && stream.backlog.len() <= WINDOW as usize
            })
    }
}

impl ResetState {
    fn of(reset: Header) -> Self {
        Self {
            host_cid: reset.host_cid,
            host_port: reset.ports.host,
            guest_port: reset.ports.guest,
            kind: reset.kind,
        }
    }

    fn header(&self) -> Header {
        let (host, guest) = (self.host_port, self.guest_port);
        Header {
            host_cid: self.host_cid,
            kind: self.kind,
            ..Header::new(Ports { host, guest }, op::RESET)
        }
    }
}

impl StreamState {
    fn of(stream: &Stream) -> Self {
        let credit = &stream.credit;
        Self {
            host_port: stream.ports.host,
            guest_port: stream.ports.guest,
            phase: match stream.phase {
                Phase::Responding => PhaseState::Responding,
                Phase::Open => PhaseState::Open,
                Phase::Closed | Phase::Requesting | Phase::AwaitingResponse => PhaseState::Closed,
            },
            guest_shut: stream.guest_shut,
            host_shut: stream.host_shut_passed,
            guest_window: credit.guest_window,
            sent: credit.sent,
            guest_read: credit.guest_read,
            unread_packets: credit.unread_packets.clone().into(),
            forwarded: credit.forwarded,
            announced: credit.announced,
            credit_requested: credit.requested,
            backlog: stream.backlog.clone().into(),
        }
    }

    fn ports(&self) -> Ports {
        Ports {
            host: self.host_port,
            guest: self.guest_port,
        }
    }

    fn attach(&self, socket: UnixStream) -> Stream {
        let phase = match self.phase {
            PhaseState::Responding => Phase::Responding,
            PhaseState::Open => Phase::Open,
            PhaseState::Closed => Phase::Closed,
        };
        let mut stream = Stream::new(self.ports(), socket, phase);
        stream.guest_shut = self.guest_shut;
        stream.host_shut = self.host_shut;
        stream.host_shut_passed = self.host_shut;
        stream.backlog = self.backlog.clone().into();
        stream.credit = Credit {
            guest_window: self.guest_window,
            sent: self.sent,
            guest_read: self.guest_read,
            unread_packets: self.unread_packets.clone().into(),
            forwarded: self.forwarded,
            announced: self.announced,
            requested: self.credit_requested,
        };
        stream
    }
}
