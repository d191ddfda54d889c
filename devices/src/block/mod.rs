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
use self::request::{MAX_SEGMENT_LEN, MAX_SEGMENTS, Request, SerialNumber};
use crate::event_fd::EventFd;
use crate::virtio::{Chain, DeviceInfo, Transport, TransportState, WriteEffect};
use crate::{DeviceError, Interrupt, Memory, MmioDevice, PollableDevice, lock};

/// One call of `process` starts no further request once it has reached either of these limits.
const MAX_REQUESTS_PER_BATCH: usize = 64;
const MAX_BYTES_PER_BATCH: usize = 4 << 20;

/// A virtio block device.
///
/// A vCPU only signals it. All I/O happens in [`PollableDevice::process`], which may block on the disk and
/// so belongs on another thread than vsock's. The registers stay accessible during I/O.
pub struct Block {
    /// Locked before `frontend`, and for as long as a request is in flight.
    disk: Mutex<Disk>,
    frontend: Mutex<Frontend>,
    id: SerialNumber,
    wakeup: EventFd,
    memory: Memory,
}

/// The state that vCPUs access through the registers.
struct Frontend {
    transport: Transport,
    /// Whether the driver has reset the device since the latest request was taken.
    was_reset: bool,
    served: IoCounts,
}

/// Counts of the I/O that a [`Block`] has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct IoCounts {
    /// Requests of any kind, failed ones too.
    pub requests: u64,
    /// The bytes of data in those requests, read or written.
    pub bytes: u64,
}

/// A saved [`Block`], without its data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlockState {
    transport: TransportState,
    id: SerialNumber,
    disk_len: u64,
    writable: bool,
    /// Whether work was pending. With this, restoring an idle device neither reads guest memory nor
    /// wakes the device's thread.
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
        let mut padded = SerialNumber::default();
        padded
            .get_mut(..id.len())
            .ok_or_else(|| {
                io::Error::new(io::ErrorKind::InvalidInput, "a disk's id exceeds 20 bytes")
            })?
            .copy_from_slice(id.as_bytes());
        let transport = Transport::new(device_info(&disk), interrupt);
        Self::from_parts(transport, disk, padded, false, memory)
    }

    /// Rebuilds a saved device over a disk of the same size and writability. Requests that were
    /// queued at the save make it ready at once.
    pub fn restore(
        state: &BlockState,
        disk: Disk,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Block, DeviceError> {
        if (disk.len(), disk.is_writable()) != (state.disk_len, state.writable) {
            return Err(DeviceError::state(
                "its disk differs in size or writability from the saved one",
            ));
        }
        let transport =
            Transport::restore(&state.transport, device_info(&disk), &memory, interrupt)?;
        Ok(Self::from_parts(
            transport, disk, state.id, state.busy, memory,
        )?)
    }

    /// Discards the top layer's data, and puts the device back in `state`. Nothing may drive the
    /// device meanwhile.
    pub fn rewind(&self, state: &BlockState) -> Result<(), DeviceError> {
        lock(&self.disk).clear_top_layer()?;
        let transport = &mut lock(&self.frontend).transport;
        transport.rewind(&state.transport, &self.memory)?;
        if state.busy {
            self.wakeup.signal()?;
        }
        Ok(())
    }

    /// The device's state, once no request is in flight. The vCPUs must be stopped, and nothing
    /// may call [`PollableDevice::process`] until guest memory and the layer are saved too.
    pub fn save(&self) -> BlockState {
        let disk = lock(&self.disk);
        let transport = &lock(&self.frontend).transport;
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

    /// The extents that the top layer's file holds.
    pub fn top_layer_map(&self) -> LayerMap {
        lock(&self.disk).top_layer_map()
    }

    /// Refuses all further writes, and returns the final extents of the top layer's file.
    pub fn make_read_only(&self) -> LayerMap {
        let mut disk = lock(&self.disk);
        let map = disk.top_layer_map();
        disk.make_read_only();
        map
    }

    /// Freezes the top layer without copying it. From now on writes go to the empty
    /// file `next`, under the same cap.
    pub fn freeze_top_layer(&self, next: File) {
        lock(&self.disk).freeze_top_layer(next);
    }

    /// Replaces the uppermost frozen layer's writable descriptor with `file`, which must be the
    /// same file opened again, and closes the writable one.
    pub fn reopen_last_frozen_layer(&self, file: File) {
        lock(&self.disk).reopen_last_frozen_layer(file);
    }

    /// The I/O done since the last call.
    pub fn take_io_counts(&self) -> IoCounts {
        std::mem::take(&mut lock(&self.frontend).served)
    }

    /// Replaces the frozen layers, the uppermost last. Once the guest has run, the new layers
    /// must hold the same data as the old layers.
    pub fn set_frozen_layers(&self, frozen: Vec<FrozenLayer>) -> io::Result<()> {
        lock(&self.disk).set_frozen_layers(frozen)
    }

    fn from_parts(
        transport: Transport,
        disk: Disk,
        id: SerialNumber,
        busy: bool,
        memory: Memory,
    ) -> io::Result<Self> {
        Ok(Self {
            disk: Mutex::new(disk),
            frontend: Mutex::new(Frontend {
                transport,
                was_reset: false,
                served: IoCounts::default(),
            }),
            id,
            wakeup: EventFd::new(busy)?,
            memory,
        })
    }

    fn pop_chain(&self) -> Result<Option<Chain<'_>>, DeviceError> {
        let mut frontend = lock(&self.frontend);
        frontend.was_reset = false;
        match frontend.transport.ring(0) {
            Some(ring) => ring.pop(&self.memory),
            None => Ok(None),
        }
    }

    fn complete_request(
        &self,
        chain: &Chain,
        written: usize,
        data_len: usize,
    ) -> Result<(), DeviceError> {
        let mut frontend = lock(&self.frontend);
        frontend.served.requests += 1;
        frontend.served.bytes = frontend.served.bytes.saturating_add(data_len as u64);
        if !frontend.was_reset
            && let Some(ring) = frontend.transport.ring(0)
        {
            ring.add_used(chain, written, &self.memory)?;
        }
        frontend.transport.interrupt_if_needed(&self.memory)
    }

    /// Makes sure that `process` runs again: at the driver's next notification, or at once if a
    /// request is already waiting.
    fn end_batch(&self) -> Result<(), DeviceError> {
        let transport = &mut lock(&self.frontend).transport;
        if let Some(ring) = transport.ring(0)
            && ring.enable_notification(&self.memory)?
        {
            self.wakeup.signal()?;
        }
        transport.interrupt_if_needed(&self.memory)
    }
}

impl MmioDevice for Block {
    fn read(&self, offset: u64, data: &mut [u8]) {
        lock(&self.frontend).transport.read(offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), DeviceError> {
        let mut frontend = lock(&self.frontend);
        match frontend.transport.write(offset, data, &self.memory)? {
            WriteEffect::None => {}
            WriteEffect::Reset => frontend.was_reset = true,
            WriteEffect::Notified => {
                // Unlock first, since the woken thread starts by taking this lock.
                drop(frontend);
                self.wakeup.signal()?;
            }
        }
        Ok(())
    }
}

impl PollableDevice for Block {
    fn ready_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    fn process(&self) -> Result<(), DeviceError> {
        let mut disk = lock(&self.disk);
        self.wakeup.clear()?;
        let mut bytes = 0;
        for _ in 0..MAX_REQUESTS_PER_BATCH {
            let Some(chain) = self.pop_chain()? else {
                break;
            };
            let request = Request::parse(&chain)?;
            let written = request.execute(&mut disk, &self.id)?;
            self.complete_request(&chain, written, request.data_len())?;
            bytes += request.data_len();
            if bytes >= MAX_BYTES_PER_BATCH {
                break;
            }
        }
        self.end_batch()
    }
}

/// `VIRTIO_BLK_F_FLUSH` isn't offered: a flush does nothing, and without the feature Linux
/// doesn't spend a request on it.
fn device_info(disk: &Disk) -> DeviceInfo {
    let read_only = u64::from(!disk.is_writable()) << VIRTIO_BLK_F_RO;
    let config: [&[u8]; 3] = [
        &(disk.len() / disk::SECTOR_SIZE).to_le_bytes(),
        &MAX_SEGMENT_LEN.to_le_bytes(),
        &MAX_SEGMENTS.to_le_bytes(),
    ];
    DeviceInfo {
        device_id: VIRTIO_ID_BLOCK,
        features: 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX | read_only,
        queues: 1,
        config: config.concat(),
    }
}
