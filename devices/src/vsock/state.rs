//! The stored form of the vsock device.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::credit::{Credit, MAX_UNREAD_PACKETS, WINDOW_SIZE};
use super::muxer::{MAX_PENDING_RESETS, MAX_STREAMS, Muxer};
use super::packet::{Header, Ports, op, shutdown};
use super::stream::{Phase, Stream};
use crate::DeviceError;
use crate::virtio::TransportState;

/// A saved [`Vsock`](super::Vsock).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VsockState {
    pub(super) transport: TransportState,
    next_host_port: u32,
    /// The resets that were waiting to be sent, and one for each stream that the host opened.
    resets: Vec<ResetState>,
    /// The streams that the guest opened.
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
    guest_shutdown: u32,
    /// Only the flags that the guest has been sent. Any others describe the old host socket.
    host_shutdown: u32,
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
    pub(super) fn new(transport: TransportState, muxer: &Muxer) -> Self {
        let opened_by_host = muxer.streams().filter(|stream| !stream.opened_by_guest);
        let resets = muxer
            .resets
            .iter()
            .copied()
            .chain(opened_by_host.map(|stream| Header::new(stream.ports, op::RESET)));
        Self {
            transport,
            next_host_port: muxer.next_host_port,
            resets: resets.map(ResetState::new).collect(),
            streams: muxer
                .streams()
                .filter(|stream| stream.opened_by_guest)
                .map(StreamState::new)
                .collect(),
        }
    }

    /// Restores the streams into an empty muxer. If the state is invalid, the listener is not
    /// called.
    pub(super) fn restore_into(&self, muxer: &mut Muxer) -> Result<(), DeviceError> {
        if !self.is_valid() {
            return Err(DeviceError::state(
                "its vsock streams break the device's limits",
            ));
        }
        muxer.next_host_port = self.next_host_port;
        muxer
            .resets
            .extend(self.resets.iter().map(ResetState::header));
        for stream in &self.streams {
            match muxer.listener.reattach(stream.host_port) {
                Some(socket) => muxer.add(stream.attach(socket))?,
                None => muxer
                    .resets
                    .push_back(Header::new(stream.ports(), op::RESET)),
            }
        }
        Ok(())
    }

    fn is_valid(&self) -> bool {
        let mut seen = BTreeSet::new();
        self.streams.len() <= MAX_STREAMS
            && self.streams.len() + self.resets.len() <= MAX_STREAMS + MAX_PENDING_RESETS
            && self.streams.iter().all(|stream| {
                seen.insert(stream.ports())
                    && (stream.guest_shutdown | stream.host_shutdown) & !shutdown::BOTH == 0
                    && stream.unread_packets.len() <= MAX_UNREAD_PACKETS
                    && stream.backlog.len() <= WINDOW_SIZE as usize
            })
    }
}

impl ResetState {
    fn new(reset: Header) -> Self {
        Self {
            host_cid: reset.host_cid,
            host_port: reset.ports.host,
            guest_port: reset.ports.guest,
            kind: reset.kind,
        }
    }

    fn header(&self) -> Header {
        Header {
            host_cid: self.host_cid,
            kind: self.kind,
            ..Header::new(
                Ports {
                    host: self.host_port,
                    guest: self.guest_port,
                },
                op::RESET,
            )
        }
    }
}

impl StreamState {
    fn new(stream: &Stream) -> Self {
        let credit = &stream.credit;
        Self {
            host_port: stream.ports.host,
            guest_port: stream.ports.guest,
            phase: match stream.phase {
                Phase::Responding => PhaseState::Responding,
                Phase::Open => PhaseState::Open,
                Phase::Closed | Phase::Requesting | Phase::AwaitingResponse => PhaseState::Closed,
            },
            guest_shutdown: stream.guest_shutdown,
            host_shutdown: stream.host_shutdown_sent,
            guest_window: credit.guest_window,
            sent: credit.sent,
            guest_read: credit.guest_read,
            unread_packets: credit.unread_packets.clone().into(),
            forwarded: credit.forwarded,
            announced: credit.announced,
            credit_requested: credit.update_requested,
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
        stream.guest_shutdown = self.guest_shutdown;
        stream.host_shutdown = self.host_shutdown;
        stream.host_shutdown_sent = self.host_shutdown;
        stream.backlog = self.backlog.clone().into();
        stream.credit = Credit {
            guest_window: self.guest_window,
            sent: self.sent,
            guest_read: self.guest_read,
            unread_packets: self.unread_packets.clone().into(),
            forwarded: self.forwarded,
            announced: self.announced,
            update_requested: self.credit_requested,
        };
        stream
    }
}
