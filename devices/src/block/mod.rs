//! The virtio block device.

mod disk;
mod layer;
mod request;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

pub use self::disk::Disk;
pub use self::layer::{FrozenLayer, LayerMap};
use self::request::{Id, MAX_SEGMENT_LEN, MAX_SEGMENTS, Request};
use crate::doorbell::Doorbell;
use crate::virtio::{Chain, Event, Model, Transport, TransportState};
use crate::{Fault, Interrupt, Memory, MmioDevice, Polled, lock};

/// One call of `process` starts no further request after this many, or this many bytes.
const REQUESTS_PER_TURN: usize = 64;
const BYTES_PER_TURN: usize = 4 << 20;

/// A virtio block device.
///
/// A vCPU only signals it. All I/O happens in [`Polled::process`], which may block on the disk and
/// so belongs on a thread apart from vsock's. The registers stay free meanwhile.
pub struct Block {
    /// Locked before `front`, and for as long as a request is in flight.
    disk: Mutex<Disk>,
    front: Mutex<Front>,
    id: Id,
    doorbell: Doorbell,
    memory: Memory,
}

/// The side that faces the guest.
struct Front {
    transport: Transport,
    /// Whether the driver has reset the device since the latest request was taken.
    was_reset: bool,
    served: Served,
}

/// An amount of a [`Block`]'s work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Served {
    /// Requests of any kind, failed ones too.
    pub requests: u64,
    /// The data in them, either way.
    pub bytes: u64,
}

/// A saved [`Block`], without its data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlockState {
    transport: TransportState,
    id: Id,
    disk_len: u64,
    writable: bool,
    /// Spares an idle device's restore a look at guest memory, and its thread a wake-up.
    busy: bool,
}

impl Block {
    /// A device whose serial number is `id`, of at most 20 bytes.
    pub fn new(
        disk: Disk,
        id: &str,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> io::Result<Block> {
        let mut padded = Id::default();
        let too_long =
            || io::Error::new(io::ErrorKind::InvalidInput, "a disk's id exceeds 20 bytes");
        (padded.get_mut(..id.len()).ok_or_else(too_long)?).copy_from_slice(id.as_bytes());
        let transport = Transport::new(model(&disk), interrupt);
        Self::assemble(transport, disk, padded, false, memory)
    }

    /// Rebuilds a saved device over a disk of the same size and writability. Requests that were
    /// queued at the save make it ready at once.
    pub fn restore(
        state: &BlockState,
        disk: Disk,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Block, Fault> {
        if (disk.len(), disk.is_writable()) != (state.disk_len, state.writable) {
            let problem = "its disk differs in size or writability from the saved one";
            return Err(Fault::state(problem));
        }
        let transport = Transport::restore(&state.transport, model(&disk), &memory, interrupt)?;
        Ok(Self::assemble(
            transport, disk, state.id, state.busy, memory,
        )?)
    }

    /// The device's state, once no request is in flight. The vCPUs must be stopped, and nothing
    /// may call [`Polled::process`] until guest memory and the layer are saved too.
    pub fn save(&self) -> BlockState {
        let disk = lock(&self.disk);
        let transport = &lock(&self.front).transport;
        BlockState {
            transport: transport.save(),
            id: self.id,
            disk_len: disk.len(),
            writable: disk.is_writable(),
            busy: transport.is_busy(&self.memory),
        }
    }

    /// Writes the frozen and top layers, merged, into the empty file `into`, without syncing it.
    /// The device goes on unchanged.
    pub fn save_layer(&self, into: &File) -> io::Result<LayerMap> {
        lock(&self.disk).save_layer(into)
    }

    /// What the top layer's file holds.
    pub fn top_map(&self) -> LayerMap {
        lock(&self.disk).top_map()
    }

    /// Refuses all further writes, and returns what the top layer's file then holds for good.
    pub fn end_writes(&self) -> LayerMap {
        let mut disk = lock(&self.disk);
        let map = disk.top_map();
        disk.make_read_only();
        map
    }

    /// Makes the top layer a frozen one without copying it. From now on writes go to the empty
    /// file `next`, under the same cap.
    pub fn freeze_top(&self, next: File) {
        lock(&self.disk).freeze_top(next);
    }

    /// Has the uppermost frozen layer read from `file`, which is the same one opened anew, and
    /// closes the descriptor that could write to it.
    pub fn reopen_uppermost(&self, file: File) {
        lock(&self.disk).reopen_uppermost(file);
    }

    /// What it has done since the last call.
    pub fn take_served(&self) -> Served {
        std::mem::take(&mut lock(&self.front).served)
    }

    /// Replaces the frozen layers, the uppermost last. Once the guest has run, the new ones must
    /// read as the old ones did.
    pub fn restack(&self, frozen: Vec<FrozenLayer>) -> io::Result<()> {
        lock(&self.disk).restack(frozen)
    }

    fn assemble(
        transport: Transport,
        disk: Disk,
        id: Id,
        busy: bool,
        memory: Memory,
    ) -> io::Result<Self> {
        Ok(Self {
            disk: Mutex::new(disk),
            front: Mutex::new(Front {
                transport,
                was_reset: false,
                served: Served::default(),
            }),
            id,
            doorbell: Doorbell::new(busy)?,
            memory,
        })
    }

    fn take(&self) -> Result<Option<Chain<'_>>, Fault> {
        let mut front = lock(&self.front);
        front.was_reset = false;
        (front.transport.ring(0)).map_or(Ok(None), |ring| ring.pop(&self.memory))
    }

    fn finish(&self, chain: &Chain, written: usize, data_len: usize) -> Result<(), Fault> {
        let mut front = lock(&self.front);
        front.served.requests += 1;
        front.served.bytes = front.served.bytes.saturating_add(data_len as u64);
        if !front.was_reset
            && let Some(ring) = front.transport.ring(0)
        {
            ring.finish(chain, written, &self.memory)?;
        }
        front.transport.announce(&self.memory)
    }

    /// Leaves the device so that either the driver or the doorbell brings the next turn.
    fn end_turn(&self) -> Result<(), Fault> {
        let transport = &mut lock(&self.front).transport;
        if let Some(ring) = transport.ring(0)
            && ring.ask_for_notice(&self.memory)?
        {
            self.doorbell.ring()?;
        }
        transport.announce(&self.memory)
    }
}

impl MmioDevice for Block {
    fn read(&self, offset: u64, data: &mut [u8]) {
        lock(&self.front).transport.read(offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), Fault> {
        let mut front = lock(&self.front);
        match front.transport.write(offset, data, &self.memory)? {
            Event::None => {}
            Event::Stopped => front.was_reset = true,
            Event::Notified => {
                // The woken thread needs the lock first of all.
                drop(front);
                self.doorbell.ring()?;
            }
        }
        Ok(())
    }
}

impl Polled for Block {
    fn ready_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    fn process(&self) -> Result<(), Fault> {
        let mut disk = lock(&self.disk);
        self.doorbell.clear()?;
        let mut bytes = 0;
        for _ in 0..REQUESTS_PER_TURN {
            let Some(chain) = self.take()? else { break };
            let request = Request::parse(&chain)?;
            let written = request.execute(&mut disk, &self.id)?;
            self.finish(&chain, written, request.data_len())?;
            bytes += request.data_len();
            if bytes >= BYTES_PER_TURN {
                break;
            }
        }
        self.end_turn()
    }
}

/// `VIRTIO_BLK_F_FLUSH` isn't offered: a flush does nothing, and without the feature Linux
/// doesn't spend a request on it.
fn model(disk: &Disk) -> Model {
    let read_only = u64::from(!disk.is_writable()) << VIRTIO_BLK_F_RO;
    let config: [&[u8]; 3] = [
        &(disk.len() / disk::SECTOR).to_le_bytes(),
        &MAX_SEGMENT_LEN.to_le_bytes(),
        &MAX_SEGMENTS.to_le_bytes(),
    ];
    Model {
        device_id: VIRTIO_ID_BLOCK,
        features: 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX | read_only,
        queues: 1,
        config: config.concat(),
    }
}
