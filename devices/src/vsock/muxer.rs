//! All streams of a device: routes packets to them, watches their sockets, and serves them round
//! robin.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::Listener;
use super::packet::{GUEST_CID, HOST_CID, Header, Ports, TYPE_STREAM, op};
use super::receive_queue::ReceiveQueue;
use super::stream::{Phase, Stream};
use crate::DeviceError;
use crate::virtio::Buffers;

pub const MAX_STREAMS: usize = 1024;
/// With this many resets waiting for receive buffers, no stream is opened and no stray packet is
/// answered. Pausing the transmit queue instead could deadlock with Linux, which pauses its
/// receive queue while its own replies wait.
pub const MAX_PENDING_RESETS: usize = 1024;
/// The ports of streams that the host opens count up from here, above the ports that it listens on.
const FIRST_HOST_PORT: u32 = 1 << 30;
const MAX_EVENTS_PER_POLL: usize = 128;

pub struct Muxer {
    pub listener: Arc<dyn Listener>,
    epoll: Arc<OwnedFd>,
    streams: BTreeMap<Ports, StreamEntry>,
    /// The streams that have something for the guest, served round robin.
    ready: VecDeque<Ports>,
    /// Reset packets that wait for a receive buffer.
    pub resets: VecDeque<Header>,
    pub next_host_port: u32,
}

struct StreamEntry {
    stream: Stream,
    /// Whether the stream is in `ready`.
    is_queued: bool,
    /// The events for which the socket is registered with epoll.
    events: EventFlags,
}

impl Muxer {
    pub fn new(listener: Arc<dyn Listener>, epoll: Arc<OwnedFd>) -> Self {
        Self {
            listener,
            epoll,
            streams: BTreeMap::new(),
            ready: VecDeque::new(),
            resets: VecDeque::new(),
            next_host_port: FIRST_HOST_PORT,
        }
    }

    pub fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.streams.values().map(|entry| &entry.stream)
    }

    /// Opens a stream to a guest port, or closes `socket` if there is no room.
    pub fn connect(&mut self, guest: u32, socket: UnixStream) -> io::Result<()> {
        while self.has_room() {
            let host = self.next_host_port;
            self.next_host_port = host.wrapping_add(1).max(FIRST_HOST_PORT);
            let ports = Ports { host, guest };
            if !self.streams.contains_key(&ports) {
                return self.add(Stream::new(ports, socket, Phase::Requesting));
            }
        }
        Ok(())
    }

    pub fn add(&mut self, stream: Stream) -> io::Result<()> {
        let ports = stream.ports;
        let events = epoll_events(&stream);
        epoll::add(
            &self.epoll,
            &stream.socket,
            EventData::new_u64(ports.token()),
            events,
        )?;
        self.streams.insert(
            ports,
            StreamEntry {
                stream,
                is_queued: false,
                events,
            },
        );
        self.update_stream(ports)
    }

    /// Closes every stream, after the driver has reset the device.
    pub fn clear(&mut self) -> io::Result<()> {
        self.ready.clear();
        self.resets.clear();
        while let Some(&ports) = self.streams.keys().next() {
            self.remove(ports)?;
        }
        Ok(())
    }

    /// Acts on one packet from the guest.
    pub fn route(&mut self, header: &Header, payload: &Buffers) -> io::Result<()> {
        if header.guest_cid != GUEST_CID {
            return Ok(());
        }
        // Any program in the guest can address another CID, so that is no fault.
        if header.host_cid == HOST_CID && header.kind == TYPE_STREAM {
            if let Some(entry) = self.streams.get_mut(&header.ports) {
                if entry.stream.phase != Phase::Closed {
                    self.resets.extend(entry.stream.handle(header, payload));
                    return self.update_stream(header.ports);
                }
            } else if header.op == op::REQUEST && self.accept(header) {
                return Ok(());
            }
        }
        if header.op != op::RESET && self.resets.len() < MAX_PENDING_RESETS {
            self.resets.push_back(header.reset_reply());
        }
        Ok(())
    }

    /// Handles the epoll events of the host's sockets.
    pub fn poll(&mut self) -> io::Result<()> {
        let mut events = [const { MaybeUninit::uninit() }; MAX_EVENTS_PER_POLL];
        let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        for event in events {
            let ports = Ports::from_token(event.data.u64());
            let flags = event.flags;
            if let Some(StreamEntry { stream, .. }) = self.streams.get_mut(&ports) {
                stream.readable |= flags != EventFlags::OUT;
                stream.hung_up |= flags.contains(EventFlags::HUP);
                stream.flush();
                self.update_stream(ports)?;
            }
        }
        Ok(())
    }

    /// Sends packets to the guest until the packets or the buffers run out.
    pub fn deliver(&mut self, receive_queue: &mut ReceiveQueue) -> Result<(), DeviceError> {
        while let Some(reset) = self.resets.front() {
            let Some(buffer) = receive_queue.pop()? else {
                return Ok(());
            };
            receive_queue.deliver(&buffer, reset)?;
            self.resets.pop_front();
        }
        while let Some(&ports) = self.ready.front() {
            if let Some(entry) = self.streams.get_mut(&ports) {
                if !entry.stream.send_packets(receive_queue)? {
                    break;
                }
                entry.is_queued = false;
            }
            self.ready.pop_front();
            self.update_stream(ports)?;
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.streams.len() < MAX_STREAMS && self.resets.len() < MAX_PENDING_RESETS
    }

    fn accept(&mut self, request: &Header) -> bool {
        if !self.has_room() {
            return false;
        }
        self.listener
            .accept(request.ports.host)
            .is_some_and(|socket| {
                let mut stream = Stream::new(request.ports, socket, Phase::Responding);
                stream.credit.update_from_guest(request);
                self.add(stream).is_ok()
            })
    }

    /// Must follow any change to a stream. Removes the stream if it is finished. Otherwise applies
    /// its shutdowns, updates its epoll events, and queues it if it has a packet for the guest.
    fn update_stream(&mut self, ports: Ports) -> io::Result<()> {
        let Some(entry) = self.streams.get_mut(&ports) else {
            return Ok(());
        };
        if entry.stream.is_finished() {
            return self.remove(ports);
        }
        entry.stream.apply_shutdowns();
        let wanted = epoll_events(&entry.stream);
        if std::mem::replace(&mut entry.events, wanted) != wanted {
            let token = EventData::new_u64(ports.token());
            epoll::modify(&self.epoll, &entry.stream.socket, token, wanted)?;
        }
        if !entry.is_queued && entry.stream.has_packet_to_send() {
            entry.is_queued = true;
            self.ready.push_back(ports);
        }
        Ok(())
    }

    fn remove(&mut self, ports: Ports) -> io::Result<()> {
        self.ready.retain(|&waiting| waiting != ports);
        if let Some(entry) = self.streams.remove(&ports) {
            // Closing alone would leave the socket in the epoll set if a duplicate is open
            // somewhere.
            epoll::delete(&self.epoll, &entry.stream.socket)?;
        }
        Ok(())
    }
}

/// The epoll events to wait for. They are edge-triggered, so a socket that can't be served yet
/// causes no further wake-up. `OUT` is included only with a backlog, since otherwise each read by
/// the host would cause a wake-up.
fn epoll_events(stream: &Stream) -> EventFlags {
    let mut flags = EventFlags::IN | EventFlags::ET;
    flags.set(EventFlags::OUT, !stream.backlog.is_empty());
    flags
}
