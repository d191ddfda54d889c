//! A VM's devices, and the dispatch of a vCPU's exits to them.

use std::sync::Arc;

use kvm_ioctls::VcpuExit;
use spacelet_devices::{
    Block, DeviceError, Disk, FrozenLayer, Interrupt, MmioDevice, Serial, Vsock,
};
use spacelet_error::{During, Error, Result};

use super::attachments::{Attachments, DiskFiles};
use super::console::{Console, ConsoleTail};
use super::throttle::DiskRate;
use crate::arch::{self, Platform};
use crate::config::MAX_DISKS;
use crate::memory::Ram;
use crate::snapshot::{Snapshot, State};
use crate::stop::Stop;

/// Virtio device 0 is the vsock, and the disks follow.
const FIRST_DISK: usize = 1;

pub(super) struct Bus {
    pub(super) platform: Arc<Platform>,
    pub(super) serial: Serial,
    pub(super) vsock: Vsock,
    pub(super) disks: Vec<AttachedDisk>,
    pub(super) disk_rate: DiskRate,
    pub(super) console: ConsoleTail,
    pub(super) ram: Ram,
}

pub(super) struct AttachedDisk {
    pub(super) device: Block,
    pub(super) writable: bool,
}

struct IrqLine {
    platform: Arc<Platform>,
    number: u8,
}

impl Interrupt for IrqLine {
    fn trigger(&self) {
        self.platform.raise(self.number);
    }
}

impl Bus {
    /// The first writable disk.
    pub(super) fn writable_disk(&self) -> Option<&Block> {
        self.disks
            .iter()
            .find(|disk| disk.writable)
            .map(|disk| &disk.device)
    }

    /// Creates the devices, in their state from `snapshot`, or else as after a reset.
    pub(super) fn new(
        platform: Platform,
        ram: Ram,
        attachments: Attachments,
        snapshot: Option<&Snapshot>,
    ) -> Result<Self> {
        check_disk_count(attachments.disks.len(), snapshot)?;
        let platform = Arc::new(platform);
        let memory = || ram.regions().clone();
        let line = |number| -> Arc<dyn Interrupt> {
            Arc::new(IrqLine {
                platform: platform.clone(),
                number,
            })
        };
        let virtio_line = |index| line(arch::virtio_slot(index).1);
        let state = snapshot.map(Snapshot::state);

        let console = ConsoleTail::default();
        let output = Box::new(Console {
            tail: console.clone(),
            sink: attachments.console,
        });
        let serial = match state {
            Some(state) => Serial::restore(&state.serial, output, line(arch::SERIAL_IRQ))
                .map_err(snapshot_mismatch)?,
            None => Serial::new(output, line(arch::SERIAL_IRQ)),
        };
        let vsock = match state {
            Some(state) => {
                Vsock::restore(&state.vsock, attachments.listener, memory(), virtio_line(0))
                    .map_err(snapshot_mismatch)?
            }
            None => Vsock::new(attachments.listener, memory(), virtio_line(0))
                .during("create the vsock")?,
        };
        let mut disks = Vec::new();
        for (index, files) in attachments.disks.into_iter().enumerate() {
            let writable = files.writable.is_some();
            let disk = open_disk(files, snapshot.and_then(|snapshot| snapshot.layer(index)))?;
            let line = virtio_line(FIRST_DISK + index);
            let device = match state {
                Some(state) => Block::restore(&state.disks[index].device, disk, memory(), line)
                    .map_err(snapshot_mismatch)?,
                None => Block::new(disk, &format!("disk{index}"), memory(), line)
                    .during("create a disk")?,
            };
            disks.push(AttachedDisk { device, writable });
        }
        Ok(Self {
            ram,
            platform,
            serial,
            vsock,
            disks,
            disk_rate: attachments.disk_rate,
            console,
        })
    }

    /// Puts the devices of a paused guest back in `state`, with nothing written to the disks.
    pub(super) fn rewind(&self, state: &State) -> Result<(), DeviceError> {
        self.console.clear();
        self.serial.rewind(&state.serial)?;
        self.vsock.rewind(&state.vsock)?;
        let mut disks = self.disks.iter().zip(&state.disks);
        disks.try_for_each(|(disk, saved)| disk.device.rewind(&saved.device))
    }

    pub(super) fn virtio_count(&self) -> usize {
        FIRST_DISK + self.disks.len()
    }

    /// Handles one exit, or says why the guest can't go on.
    pub(super) fn handle_exit(&self, exit: VcpuExit<'_>) -> Result<(), Stop> {
        match exit {
            VcpuExit::MmioRead(address, data) => match self.virtio_at(address) {
                Some((device, offset)) => device.read(offset, data),
                None => self.platform.read_mmio(address, data),
            },
            VcpuExit::MmioWrite(address, data) => match self.virtio_at(address) {
                Some((device, offset)) => device.write(offset, data)?,
                None => self.platform.write_mmio(address, data),
            },
            other => self.platform.handle_exit(other, &self.serial, &self.ram)?,
        }
        Ok(())
    }

    fn virtio_at(&self, address: u64) -> Option<(&dyn MmioDevice, u64)> {
        let (index, offset) = arch::virtio_at(address)?;
        Some(match index.checked_sub(FIRST_DISK) {
            Some(disk) => (&self.disks.get(disk)?.device, offset),
            None => (&self.vsock, offset),
        })
    }
}

fn snapshot_mismatch(fault: DeviceError) -> Error {
    Error::invalid("a device", format!("does not match the snapshot: {fault}"))
}

fn check_disk_count(count: usize, snapshot: Option<&Snapshot>) -> Result<()> {
    let problem = match snapshot.map(|snapshot| snapshot.state().disks.len()) {
        Some(saved) if saved != count => format!("is {count}, but the snapshot has {saved}"),
        _ if count > MAX_DISKS => format!("is {count}, but must be at most {MAX_DISKS}"),
        _ => return Ok(()),
    };
    Err(Error::invalid("the number of disks", problem))
}

fn open_disk(files: DiskFiles, frozen: Option<FrozenLayer>) -> Result<Disk> {
    match files.writable {
        Some((layer, cap)) => Disk::layered(files.base, frozen, layer, cap),
        None => Disk::read_only(files.base),
    }
    .during("attach a disk")
}
