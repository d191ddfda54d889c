//! The virtio socket device, whose host ends are Unix streams.

mod credit;
mod listener;
mod muxer;
mod packet;
mod receive_queue;
mod state;
mod stream;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

pub use self::listener::Listener;
use self::muxer::Muxer;
use self::packet::{GUEST_CID, Header};
use self::receive_queue::ReceiveQueue;
pub use self::state::VsockState;
use crate::event_fd::EventFd;
use crate::virtio::{DeviceInfo, QUEUE_SIZE, Transport, WriteEffect};
use crate::{DeviceError, Interrupt, Memory, MmioDevice, PollableDevice, lock};

const RECEIVE_QUEUE: usize = 0;
const TRANSMIT_QUEUE: usize = 1;
/// The epoll token of `Inner::wakeup`. If a stream has the same token, that costs the stream one
/// needless read.
const WAKEUP_TOKEN: u64 = u64::MAX;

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
    muxer: Muxer,
    /// Signalled when a batch ends with work left, so that the device is polled again.
    wakeup: EventFd,
    is_wakeup_signalled: bool,
    memory: Memory,
}

impl Vsock {
    /// A device with no streams.
    pub fn new(
        listener: Arc<dyn Listener>,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> io::Result<Vsock> {
        Self::from_parts(Transport::new(device_info(), interrupt), listener, memory)
    }

    /// Rebuilds a saved device. Streams that `listener` reattaches go on where they were, with no
    /// handshake. The others, and all that the host had opened, are reset.
    ///
    /// Call [`PollableDevice::process`] once before the guest runs, with the interrupt controller restored.
    /// That serves packets in flight at the save, and gives the guest the bytes that already wait
    /// in reattached sockets.
    pub fn restore(
        state: &VsockState,
        listener: Arc<dyn Listener>,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Vsock, DeviceError> {
        let transport = Transport::restore(&state.transport, device_info(), &memory, interrupt)?;
        let vsock = Self::from_parts(transport, listener, memory)?;
        state.restore_into(&mut lock(&vsock.inner).muxer)?;
        Ok(vsock)
    }

    /// Closes every stream, and then does as [`restore`](Self::restore) does, in place. Nothing may
    /// drive the device meanwhile.
    pub fn rewind(&self, state: &VsockState) -> Result<(), DeviceError> {
        let inner = &mut *lock(&self.inner);
        inner.transport.rewind(&state.transport, &inner.memory)?;
        inner.muxer.clear()?;
        state.restore_into(&mut inner.muxer)
    }

    /// The device's state, with the bytes taken from the guest and not yet written to a host end.
    /// Nothing may drive the device until guest memory is saved too. It then goes on unchanged.
    pub fn save(&self) -> VsockState {
        let inner = lock(&self.inner);
        VsockState::new(inner.transport.save(), &inner.muxer)
    }

    /// Connects `stream` to a guest port. If the guest refuses, or the stream limit is reached,
    /// `stream` is closed.
    pub fn connect(&self, port: u32, stream: UnixStream) -> Result<(), DeviceError> {
        let mut inner = lock(&self.inner);
        inner.muxer.connect(port, stream)?;
        inner.process_queues()
    }

    fn from_parts(
        transport: Transport,
        listener: Arc<dyn Listener>,
        memory: Memory,
    ) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let wakeup = EventFd::new(false)?;
        let token = EventData::new_u64(WAKEUP_TOKEN);
        epoll::add(&epoll, &wakeup, token, EventFlags::IN)?;
        let inner = Mutex::new(Inner {
            transport,
            muxer: Muxer::new(listener, epoll.clone()),
            wakeup,
            is_wakeup_signalled: false,
            memory,
        });
        Ok(Self { epoll, inner })
    }
}

impl Inner {
    /// Serves up to a queue's worth of packets each way, for at most one interrupt.
    fn process_queues(&mut self) -> Result<(), DeviceError> {
        let work_left = self.process_transmit_queue()? | self.process_receive_queue()?;
        if work_left && !self.is_wakeup_signalled {
            self.wakeup.signal()?;
        } else if !work_left && self.is_wakeup_signalled {
            self.wakeup.clear()?;
        }
        self.is_wakeup_signalled = work_left;
        self.transport.interrupt_if_needed(&self.memory)
    }

    /// Handles the guest's packets, and returns whether some are left.
    fn process_transmit_queue(&mut self) -> Result<bool, DeviceError> {
        let Some(ring) = self.transport.ring(TRANSMIT_QUEUE) else {
            return Ok(false);
        };
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = ring.pop(&self.memory)? else {
                return Ok(false);
            };
            let (header, payload) = Header::parse(&chain.readable)?;
            self.muxer.route(&header, &payload)?;
            ring.add_used(&chain, 0, &self.memory)?;
        }
        ring.enable_notification(&self.memory)
    }

    /// Sends packets to the guest, and returns whether some may be left.
    fn process_receive_queue(&mut self) -> Result<bool, DeviceError> {
        let Some(ring) = self.transport.ring(RECEIVE_QUEUE) else {
            return Ok(false);
        };
        let mut receive_queue = ReceiveQueue::new(ring, &self.memory);
        self.muxer.deliver(&mut receive_queue)?;
        Ok(receive_queue.is_exhausted() && ring.enable_notification(&self.memory)?)
    }
}

impl MmioDevice for Vsock {
    fn read(&self, offset: u64, data: &mut [u8]) {
        lock(&self.inner).transport.read(offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), DeviceError> {
        let inner = &mut *lock(&self.inner);
        match inner.transport.write(offset, data, &inner.memory)? {
            WriteEffect::None => Ok(()),
            WriteEffect::Notified => inner.process_queues(),
            WriteEffect::Reset => Ok(inner.muxer.clear()?),
        }
    }
}

impl PollableDevice for Vsock {
    fn ready_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn process(&self) -> Result<(), DeviceError> {
        let mut inner = lock(&self.inner);
        inner.muxer.poll()?;
        inner.process_queues()
    }
}

fn device_info() -> DeviceInfo {
    DeviceInfo {
        device_id: VIRTIO_ID_VSOCK,
        features: 0,
        // The third carries events, of which the device sends none.
        queues: 3,
        config: GUEST_CID.to_le_bytes().into(),
    }
}
