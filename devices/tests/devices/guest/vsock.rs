//! A vsock driver with its sockets.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use spacelet_devices::{DeviceError, PollableDevice, Vsock, VsockState};

use super::Driver;
use super::queue::Part;
use super::socket::*;
use crate::host::{Host, run_until_idle, socket_pair, stored};

pub const RECEIVE: usize = 0;
pub const TRANSMIT: usize = 1;
pub const HOST_PORT: u32 = 5000;
/// The guest accepts streams on this port alone.
pub const LISTENING: u32 = 80;
pub const DEFAULT_WINDOW: u32 = 256 << 10;
pub const RECEIVE_BUFFER_LEN: usize = 3776;

/// A socket's guest port and host port.
pub type Id = (u32, u32);

pub struct Guest {
    pub driver: Driver<Vsock>,
    pub host: Arc<Host>,
    pub sockets: BTreeMap<Id, Socket>,
    /// The stream and operation of each packet received.
    pub log: Vec<(Id, u16)>,
    /// The packets that matched no socket.
    pub unmatched: Vec<Packet>,
    /// The descriptors of each receive buffer. With none, the queue isn't refilled.
    pub receive_layout: Vec<usize>,
    next_port: u32,
}

impl Guest {
    pub fn new() -> Self {
        Self::with_layout(&[RECEIVE_BUFFER_LEN])
    }

    pub fn with_layout(receive_layout: &[usize]) -> Self {
        let host = Arc::<Host>::default();
        let mut guest = Self {
            driver: Driver::new(|memory, line| Vsock::new(host.clone(), memory, line).unwrap()),
            host,
            sockets: BTreeMap::new(),
            log: Vec::new(),
            unmatched: Vec::new(),
            receive_layout: receive_layout.to_vec(),
            next_port: 1024,
        };
        guest.driver.start();
        guest.refill();
        guest
    }

    /// Replaces the device, and calls `process` once on the new device.
    pub fn restore(&mut self, state: &VsockState) -> Result<(), DeviceError> {
        let device = Vsock::restore(
            &stored(state),
            self.host.clone(),
            self.driver.memory.clone(),
            self.driver.line.clone(),
        )?;
        self.driver.device = Arc::new(device);
        self.driver.device.process()
    }

    pub fn socket(&mut self, id: Id) -> &mut Socket {
        self.sockets.get_mut(&id).unwrap()
    }

    pub fn refill(&mut self) {
        let parts: Vec<_> = self
            .receive_layout
            .iter()
            .copied()
            .map(Part::Writable)
            .collect();
        while !parts.is_empty() && self.driver.queues[RECEIVE].free() > 0 {
            self.driver.queues[RECEIVE].offer(&parts, parts.len() > 1);
        }
        self.driver.try_kick(RECEIVE).unwrap();
    }

    /// Queues a packet without a notification, split as Linux splits a large packet.
    pub fn offer(&mut self, packet: &Packet) {
        let bytes = packet.encode();
        let (header, payload) = bytes.split_at(HEADER_LEN);
        let parts = std::iter::once(header).chain(payload.chunks(32 << 10));
        let parts: Vec<_> = parts.map(Part::Readable).collect();
        let queue = &mut self.driver.queues[TRANSMIT];
        if queue.free() == 0 {
            queue.collect();
        }
        queue.offer(&parts, true);
    }

    pub fn transmit(&mut self, packet: &Packet) {
        self.offer(packet);
        self.driver.try_kick(TRANSMIT).unwrap();
    }

    pub fn send(&mut self, id: Id, op: u16, payload: &[u8]) {
        let packet = self.socket(id).packet(op, payload);
        self.transmit(&packet);
    }

    pub fn shut_down(&mut self, id: Id, flags: u32) {
        let packet = self.socket(id).packet(SHUTDOWN, &[]);
        self.transmit(&Packet { flags, ..packet });
    }

    /// Writes as much as credit allows, and returns how much.
    pub fn write(&mut self, id: Id, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.socket(id).credit());
        for payload in bytes[..len].chunks(MAX_PAYLOAD) {
            self.send(id, DATA, payload);
        }
        len
    }

    pub fn read_packets(&mut self, id: Id, count: usize) -> Vec<u8> {
        let (bytes, update) = self.socket(id).read_packets(count);
        if update {
            self.send(id, CREDIT_UPDATE, &[]);
        }
        bytes
    }

    pub fn read(&mut self, id: Id) -> Vec<u8> {
        self.read_packets(id, usize::MAX)
    }

    /// Asks for a stream, without waiting for the answer.
    pub fn dial(&mut self, host_port: u32, window: u32) -> Id {
        self.next_port += 1;
        let id = (self.next_port, host_port);
        self.open(id, window);
        self.send(id, REQUEST, &[]);
        id
    }

    pub fn connect_with(&mut self, window: u32) -> (Id, UnixStream) {
        let id = self.dial(HOST_PORT, window);
        self.run_until_idle();
        assert!(self.socket(id).connected);
        (id, self.host.next_accepted().unwrap())
    }

    pub fn connect(&mut self) -> (Id, UnixStream) {
        self.connect_with(DEFAULT_WINDOW)
    }

    /// Makes the host connect to a guest port.
    pub fn connect_from_host(&mut self, port: u32) -> (Id, UnixStream) {
        let (host_end, device_end) = socket_pair();
        self.driver.device.connect(port, device_end).unwrap();
        self.run_until_idle();
        (self.log.last().unwrap().0, host_end)
    }

    /// Handles an interrupt, if there is one.
    pub fn handle_interrupt(&mut self) -> bool {
        if !self.driver.interrupted() {
            return false;
        }
        self.driver.queues[TRANSMIT].collect();
        for used in self.driver.queues[RECEIVE].collect() {
            self.dispatch(Packet::decode(&used.bytes[..used.written]));
        }
        self.refill();
        true
    }

    /// Runs the device and the driver until both would sleep.
    pub fn run_until_idle(&mut self) {
        run_until_idle(&*self.driver.device);
        while self.handle_interrupt() {
            run_until_idle(&*self.driver.device);
        }
    }

    /// All that the host can read, and whether the stream's end came after it.
    pub fn drain(&mut self, mut host: &UnixStream) -> (Vec<u8>, bool) {
        let mut bytes = Vec::new();
        loop {
            self.run_until_idle();
            let before = bytes.len();
            match host.read_to_end(&mut bytes) {
                Ok(_) => return (bytes, true),
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
            if bytes.len() == before {
                return (bytes, false);
            }
        }
    }

    fn open(&mut self, id: Id, window: u32) -> &mut Socket {
        self.sockets.entry(id).or_insert(Socket {
            guest_port: id.0,
            host_port: id.1,
            window,
            ..Socket::default()
        })
    }

    fn dispatch(&mut self, packet: Packet) {
        let id = (packet.guest_port, packet.host_port);
        self.log.push((id, packet.op));
        match self.sockets.get_mut(&id) {
            Some(socket) => socket.receive(packet),
            None if packet.op != REQUEST => self.unmatched.push(packet),
            None => {
                let op = if id.0 == LISTENING { RESPONSE } else { RESET };
                self.open(id, DEFAULT_WINDOW)
                    .receive(Packet { op, ..packet });
                self.send(id, op, &[]);
            }
        }
    }
}
