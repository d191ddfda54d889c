//! A block driver.

use std::sync::Arc;

use spacelet_devices::{Block, BlockState, DeviceError, Disk};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

use super::Driver;
use super::queue::{Part, Used};
use crate::host::{empty_file, file_of, run_until_idle, stored};

pub const OK: u8 = 0;
pub const IOERR: u8 = 1;
pub const UNSUPPORTED: u8 = 2;

pub fn header(kind: u32, sector: u64) -> [u8; 16] {
    (u128::from(sector) << 64 | u128::from(kind)).to_le_bytes()
}

pub fn writable_disk(base: &[u8]) -> Disk {
    Disk::layered(file_of(base), None, empty_file(), u64::MAX).unwrap()
}

impl Driver<Block> {
    pub fn over(disk: Disk) -> Self {
        let mut driver = Self::new(|memory, line| Block::new(disk, "root", memory, line).unwrap());
        driver.start();
        driver
    }

    pub fn restore(&mut self, state: &BlockState, disk: Disk) -> Result<(), DeviceError> {
        let device = Block::restore(&stored(state), disk, self.memory.clone(), self.line.clone())?;
        self.device = Arc::new(device);
        Ok(())
    }

    pub fn submit(&mut self, kind: u32, sector: u64, data: Part) {
        let parts = [
            Part::Readable(&header(kind, sector)),
            data,
            Part::Writable(1),
        ];
        self.queues[0].offer(&parts, true);
        self.try_kick(0).unwrap();
    }

    pub fn completions(&mut self) -> Vec<Used> {
        run_until_idle(&*self.device);
        assert!(self.interrupted());
        self.queues[0].collect()
    }

    /// The data and the status of the one request in flight.
    pub fn outcome(&mut self) -> (Vec<u8>, u8) {
        let [Used { mut bytes, .. }] = self.completions().try_into().ok().unwrap();
        let status = bytes.pop().unwrap();
        (bytes, status)
    }

    pub fn read(&mut self, sector: u64, len: usize) -> Result<Vec<u8>, u8> {
        self.submit(VIRTIO_BLK_T_IN, sector, Part::Writable(len));
        match self.outcome() {
            (bytes, OK) => Ok(bytes),
            (_, status) => Err(status),
        }
    }

    pub fn write(&mut self, sector: u64, bytes: &[u8]) -> u8 {
        self.submit(VIRTIO_BLK_T_OUT, sector, Part::Readable(bytes));
        self.outcome().1
    }
}
