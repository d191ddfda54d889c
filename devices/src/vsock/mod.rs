//! The virtio socket device, whose host ends are Unix streams.

mod credit;
mod outbox;
mod packet;
mod state;
mod stream;
mod switch;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use self::outbox::Outbox;
use self::packet::{GUEST_CID, Header};
pub use self::state::VsockState;
use self::switch::Switch;
use crate::doorbell::Doorbell;
use crate::virtio::{Event, Model, QUEUE_SIZE, Transport};
use crate::{Fault, Interrupt, Memory, MmioDevice, Polled, lock};

const RECEIVE_QUEUE: usize = 0;
const TRANSMIT_QUEUE: usize = 1;
/// Should a stream have the same token, it costs that stream one needless read.
const DOORBELL_TOKEN: u64 = u64::MAX;

/// Supplies the host ends of the streams that the guest makes.
///
/// It is called with the device locked, often on a vCPU's thread, so it must be quick and must
/// not call back into the device.
pub trait Listener: Send + Sync {
    /// The guest connects to this host port. `None` refuses at once.
    fn accept(&self, port: u32) -> Option<UnixStream>;

    /// On restore, the new host end of a stream that the guest had made to this host port. `None`
    /// resets the stream.
    fn reattach(&self, port: u32) -> Option<UnixStream>;
}

/// A virtio socket device with up to 1,024 streams. The guest's CID is 3.
///
/// The guest's packets are served on the vCPU's thread, so a reply reaches its host socket with no
/// thread in between. No call on a socket blocks, whatever the socket's mode. For each stream, the
/// device holds at most 128 KiB that the host end has no room for.
pub struct Vsock {
    epoll: Arc<OwnedFd>,
    inner: Mutex<Inner>,
}

struct Inner {
    transport: Transport,
    switch: Switch,
    /// Brings another turn when one ends with work left.
    doorbell: Doorbell,
    ringing: bool,
    memory: Memory,
}

impl Vsock {
    /// A device with no streams.
    pub fn new(
        listener: Arc<dyn Listener>,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> io::Result<Vsock> {
        Self::assemble(Transport::new(model(), interrupt), listener, memory)
    }

    /// Rebuilds a saved device. Streams that `listener` reattaches go on where they were, with no
    /// handshake. The others, and all that the host had made, are reset.
    ///
    /// Call [`Polled::process`] once before the guest runs, with the interrupt controller restored.
    /// That serves packets in flight at the save, and gives the guest the bytes that already wait
    /// in reattached sockets.
    pub fn restore(
        state: &VsockState,
        listener: Arc<dyn Listener>,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Vsock, Fault> {
        let transport = Transport::restore(&state.transport, model(), &memory, interrupt)?;
        let vsock = Self::assemble(transport, listener, memory)?;
        state.fill(&mut lock(&vsock.inner).switch)?;
        Ok(vsock)
    }

    /// The device's state, with the bytes taken from the guest and not yet written to a host end.
    /// Nothing may drive the device until guest memory is saved too. It then goes on unchanged.
    pub fn save(&self) -> VsockState {
        let inner = lock(&self.inner);
        VsockState::new(inner.transport.save(), &inner.switch)
    }

    /// Connects `stream` to a guest port. If the guest refuses, or the stream limit is reached,
    /// `stream` is closed.
    pub fn connect(&self, port: u32, stream: UnixStream) -> Result<(), Fault> {
        let mut inner = lock(&self.inner);
        inner.switch.connect(port, stream)?;
        inner.take_turn()
    }

    fn assemble(
        transport: Transport,
        listener: Arc<dyn Listener>,
        memory: Memory,
    ) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let doorbell = Doorbell::new(false)?;
        let token = EventData::new_u64(DOORBELL_TOKEN);
        epoll::add(&epoll, &doorbell, token, EventFlags::IN)?;
        let inner = Mutex::new(Inner {
            transport,
            switch: Switch::new(listener, epoll.clone()),
            doorbell,
            ringing: false,
            memory,
        });
        Ok(Self { epoll, inner })
    }
}

impl Inner {
    /// Serves up to a queue's worth of packets each way, for at most one interrupt.
    fn take_turn(&mut self) -> Result<(), Fault> {
        let work_left = self.take_packets()? | self.give_packets()?;
        match (std::mem::replace(&mut self.ringing, work_left), work_left) {
            (false, true) => self.doorbell.ring()?,
            (true, false) => self.doorbell.clear()?,
            _ => {}
        }
        self.transport.announce(&self.memory)
    }

    /// Returns whether work is left.
    fn take_packets(&mut self) -> Result<bool, Fault> {
        let Some(ring) = self.transport.ring(TRANSMIT_QUEUE) else {
            return Ok(false);
        };
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = ring.pop(&self.memory)? else {
                return Ok(false);
            };
            let (header, payload) = Header::parse(&chain.readable)?;
            self.switch.route(&header, &payload)?;
            ring.finish(&chain, 0, &self.memory)?;
        }
        ring.ask_for_notice(&self.memory)
    }

    /// Returns whether work may be left.
    fn give_packets(&mut self) -> Result<bool, Fault> {
        let Some(ring) = self.transport.ring(RECEIVE_QUEUE) else {
            return Ok(false);
        };
        let mut outbox = Outbox::new(ring, &self.memory);
        self.switch.deliver(&mut outbox)?;
        let spent = outbox.is_spent();
        Ok(spent && ring.ask_for_notice(&self.memory)?)
    }
}

impl MmioDevice for Vsock {
    fn read(&self, offset: u64, data: &mut [u8]) {
        lock(&self.inner).transport.read(offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), Fault> {
        let inner = &mut *lock(&self.inner);
        match inner.transport.write(offset, data, &inner.memory)? {
            Event::None => Ok(()),
            Event::Notified => inner.take_turn(),
            Event::Stopped => Ok(inner.switch.clear()?),
        }
    }
}

impl Polled for Vsock {
    fn ready_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn process(&self) -> Result<(), Fault> {
        let mut inner = lock(&self.inner);
        inner.switch.poll()?;
        inner.take_turn()
    }
}

fn model() -> Model {
    Model {
        device_id: VIRTIO_ID_VSOCK,
        features: 0,
        // The third carries events, of which the device sends none.
        queues: 3,
        config: GUEST_CID.to_le_bytes().into(),
    }
}
