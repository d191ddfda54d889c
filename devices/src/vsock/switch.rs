//! All streams of a device: routes packets to them, watches their sockets, and gives them turns.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::Listener;
use super::outbox::Outbox;
use super::packet::{GUEST_CID, HOST_CID, Header, Ports, TYPE_STREAM, op};
use super::stream::{Phase, Stream};
use crate::Fault;
use crate::virtio::Buffers;

pub const MAX_STREAMS: usize = 1024;
/// With this many resets waiting for receive buffers, no stream is opened and no stray packet is
/// answered. Pausing the transmit queue instead could deadlock with Linux, which pauses its
/// receive queue while its own replies wait.
pub const MAX_REFUSALS: usize = 1024;
/// Host-made streams count up from here, clear of the ports that the host listens on.
const FIRST_HOST_PORT: u32 = 1 << 30;
const EVENTS_PER_TURN: usize = 128;

pub struct Switch {
    listener: Arc<dyn Listener>,
    epoll: Arc<OwnedFd>,
    slots: BTreeMap<Ports, Slot>,
    /// The streams that have something for the guest, served round robin.
    turns: VecDeque<Ports>,
    pub resets: VecDeque<Header>,
    pub next_host_port: u32,
}

struct Slot {
    stream: Stream,
    in_line: bool,
    watched: EventFlags,
}

impl Switch {
    pub fn new(listener: Arc<dyn Listener>, epoll: Arc<OwnedFd>) -> Self {
        Self {
            listener,
            epoll,
            slots: BTreeMap::new(),
            turns: VecDeque::new(),
            resets: VecDeque::new(),
            next_host_port: FIRST_HOST_PORT,
        }
    }

    pub fn listener(&self) -> &dyn Listener {
        &*self.listener
    }

    pub fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.slots.values().map(|slot| &slot.stream)
    }

    /// Opens a stream to a guest port, or closes `socket` if there is no room.
    pub fn connect(&mut self, guest: u32, socket: UnixStream) -> io::Result<()> {
        while self.has_room() {
            let host = self.next_host_port;
            self.next_host_port = host.wrapping_add(1).max(FIRST_HOST_PORT);
            let ports = Ports { host, guest };
            if !self.slots.contains_key(&ports) {
                return self.add(Stream::new(ports, socket, Phase::Requesting));
            }
        }
        Ok(())
    }

    pub fn add(&mut self, stream: Stream) -> io::Result<()> {
        let (ports, watched) = (stream.ports, interest(&stream));
        let token = EventData::new_u64(ports.token());
        epoll::add(&self.epoll, &stream.socket, token, watched)?;
        let slot = Slot {
            stream,
            in_line: false,
            watched,
        };
        self.slots.insert(ports, slot);
        self.settle(ports)
    }

    /// Closes every stream, for a driver that has forgotten them.
    pub fn clear(&mut self) -> io::Result<()> {
        self.turns.clear();
        self.resets.clear();
        while let Some(&ports) = self.slots.keys().next() {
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
            if let Some(slot) = self.slots.get_mut(&header.ports) {
                if slot.stream.phase != Phase::Closed {
                    self.resets.extend(slot.stream.handle(header, payload));
                    return self.settle(header.ports);
                }
            } else if header.op == op::REQUEST && self.accept(header) {
                return Ok(());
            }
        }
        if header.op != op::RESET && self.resets.len() < MAX_REFUSALS {
            self.resets.push_back(header.refusal());
        }
        Ok(())
    }

    /// Acts on what has happened to the host's sockets.
    pub fn poll(&mut self) -> io::Result<()> {
        let mut events = [const { MaybeUninit::uninit() }; EVENTS_PER_TURN];
        let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        for event in events {
            let (ports, flags) = (Ports::from_token(event.data.u64()), event.flags);
            if let Some(Slot { stream, .. }) = self.slots.get_mut(&ports) {
                stream.readable |= flags != EventFlags::OUT;
                stream.hung_up |= flags.contains(EventFlags::HUP);
                stream.flush();
                self.settle(ports)?;
            }
        }
        Ok(())
    }

    /// Gives the guest packets until they or the buffers run out.
    pub fn deliver(&mut self, outbox: &mut Outbox) -> Result<(), Fault> {
        while let Some(reset) = self.resets.front() {
            let Some(buffer) = outbox.take()? else {
                return Ok(());
            };
            outbox.deliver(&buffer, reset)?;
            self.resets.pop_front();
        }
        while let Some(&ports) = self.turns.front() {
            if let Some(slot) = self.slots.get_mut(&ports) {
                if !slot.stream.take_turn(outbox)? {
                    break;
                }
                slot.in_line = false;
            }
            self.turns.pop_front();
            self.settle(ports)?;
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.slots.len() < MAX_STREAMS && self.resets.len() < MAX_REFUSALS
    }

    fn accept(&mut self, request: &Header) -> bool {
        if !self.has_room() {
            return false;
        }
        self.listener
            .accept(request.ports.host)
            .is_some_and(|socket| {
                let mut stream = Stream::new(request.ports, socket, Phase::Responding);
                stream.credit.learn(request);
                self.add(stream).is_ok()
            })
    }

    /// Follows up on any change to a stream.
    fn settle(&mut self, ports: Ports) -> io::Result<()> {
        let Some(slot) = self.slots.get_mut(&ports) else {
            return Ok(());
        };
        if slot.stream.is_over() {
            return self.remove(ports);
        }
        slot.stream.pass_on_shutdowns();
        let wanted = interest(&slot.stream);
        if std::mem::replace(&mut slot.watched, wanted) != wanted {
            let token = EventData::new_u64(ports.token());
            epoll::modify(&self.epoll, &slot.stream.socket, token, wanted)?;
        }
        if !slot.in_line && slot.stream.wants_turn() {
            slot.in_line = true;
            self.turns.push_back(ports);
        }
        Ok(())
    }

    fn remove(&mut self, ports: Ports) -> io::Result<()> {
        self.turns.retain(|&waiting| waiting != ports);
        if let Some(slot) = self.slots.remove(&ports) {
            // Closing alone would leave it watched if a duplicate is open somewhere.
            epoll::delete(&self.epoll, &slot.stream.socket)?;
        }
        Ok(())
    }
}

/// Edges only, so a socket that can't be served yet wakes nobody again. Room to write matters
/// only with a backlog: otherwise each read by the host would be a wake-up.
fn interest(stream: &Stream) -> EventFlags {
    let mut flags = EventFlags::IN | EventFlags::ET;
    flags.set(EventFlags::OUT, !stream.backlog.is_empty());
    flags
}
