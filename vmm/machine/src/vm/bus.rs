//! A VM's devices, and the way to them from a vCPU's exits.

use std::sync::Arc;

use kvm_ioctls::VcpuExit;
use spacelet_devices::{Block, Disk, Fault, FrozenLayer, Interrupt, MmioDevice, Serial, Vsock};
use spacelet_error::{During, Error, Result, StopReason};

use super::attachments::{Attachments, DiskFiles};
use super::console::{Console, ConsoleTail};
use super::throttle::DiskRate;
use crate::arch::{self, Platform};
use crate::config::MAX_DISKS;
use crate::memory::Ram;
use crate::snapshot::Snapshot;

/// How a failure starts when KVM itself gave up on the guest's code.
pub(super) const UNEXPECTED_EXIT: &str = "KVM stopped with";
/// Virtio device 0 is the vsock, and the disks follow.
const FIRST_DISK: usize = 1;

pub(super) struct Bus {
    pub(super) platform: Arc<Platform>,
    pub(super) serial: Serial,
    pub(super) vsock: Vsock,
    pub(super) disks: Vec<Drive>,
    pub(super) disk_rate: DiskRate,
    pub(super) console: ConsoleTail,
    pub(super) ram: Ram,
}

pub(super) struct Drive {
    pub(super) device: Block,
    pub(super) writable: bool,
}

struct Line {
    platform: Arc<Platform>,
    number: u8,
}

impl Interrupt for Line {
    fn trigger(&self) {
        self.platform.raise(self.number);
    }
}

impl Bus {
    /// The first one, if there is any.
    pub(super) fn writable_disk(&self) -> Option<&Block> {
        let found = self.disks.iter().find(|disk| disk.writable);
        found.map(|disk| &disk.device)
    }

    /// Makes the devices: as in `snapshot` if there is one, else as after a reset.
    pub(super) fn new(
        platform: Platform,
        ram: Ram,
        host: Attachments,
        snapshot: Option<&Snapshot>,
    ) -> Result<Self> {
        check_disk_count(host.disks.len(), snapshot)?;
        let platform = Arc::new(platform);
        let memory = || platform.memory().clone();
        let line = |number| -> Arc<dyn Interrupt> {
            let platform = platform.clone();
            Arc::new(Line { platform, number })
        };
        let virtio_line = |index| line(arch::virtio_slot(index).1);
        let state = snapshot.map(Snapshot::state);

        let console = ConsoleTail::default();
        let output = Box::new(Console {
            tail: console.clone(),
            sink: host.console,
        });
        let serial = match state {
            Some(state) => {
                Serial::restore(&state.serial, output, line(arch::SERIAL_IRQ)).map_err(unfit)?
            }
            None => Serial::new(output, line(arch::SERIAL_IRQ)),
        };
        let vsock = match state {
            Some(state) => Vsock::restore(&state.vsock, host.listener, memory(), virtio_line(0))
                .map_err(unfit)?,
            None => {
                Vsock::new(host.listener, memory(), virtio_line(0)).during("create the vsock")?
            }
        };
        let mut disks = Vec::new();
        for (index, files) in host.disks.into_iter().enumerate() {
            let writable = files.writable.is_some();
            let disk = open_disk(files, snapshot.and_then(|snapshot| snapshot.layer(index)))?;
            let line = virtio_line(FIRST_DISK + index);
            let device = match state {
                Some(state) => Block::restore(&state.disks[index].device, disk, memory(), line)
                    .map_err(unfit)?,
                None => Block::new(disk, &format!("disk{index}"), memory(), line)
                    .during("create a disk")?,
            };
            disks.push(Drive { device, writable });
        }
        Ok(Self {
            ram,
            platform,
            serial,
            vsock,
            disks,
            disk_rate: host.disk_rate,
            console,
        })
    }

    pub(super) fn virtio_count(&self) -> usize {
        FIRST_DISK + self.disks.len()
    }

    /// Serves one exit, or says why the guest can't go on.
    pub(super) fn handle(&self, exit: VcpuExit<'_>) -> Result<(), StopReason> {
        match exit {
            VcpuExit::IoIn(port, data) => self.platform.read_port(&self.serial, port, data),
            VcpuExit::IoOut(port, data) => self.platform.write_port(&self.serial, port, data)?,
            VcpuExit::MmioRead(address, data) => match self.virtio_at(address) {
                Some((device, offset)) => device.read(offset, data),
                None => self.platform.read_mmio(address, data),
            },
            VcpuExit::MmioWrite(address, data) => match self.virtio_at(address) {
                Some((device, offset)) => device.write(offset, data).map_err(stop_reason)?,
                None => self.platform.write_mmio(address, data),
            },
            VcpuExit::Shutdown => return Err(StopReason::TripleFault),
            other => {
                let problem = format!("{UNEXPECTED_EXIT} {other:?}");
                return Err(StopReason::HostFailure(problem));
            }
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

pub(super) fn stop_reason(fault: Fault) -> StopReason {
    match fault {
        Fault::Host(_) | Fault::Storage(_) => StopReason::HostFailure(fault.to_string()),
        _ => StopReason::Misbehaved(fault.to_string()),
    }
}

fn unfit(fault: Fault) -> Error {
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
