//! The registers of virtio-mmio, on both kinds of device.

use std::sync::Arc;

use spacelet_devices::{
    Block, DeviceError, Disk, MMIO_SIZE, Memory, MmioDevice, PollableDevice, Vsock,
};
use virtio_bindings::virtio_mmio::*;

use crate::Harness;
use crate::choices::{Choices, random_seeds};
use crate::guest::queue::area;
use crate::guest::{ACKNOWLEDGE_AND_DRIVER, DRIVER_OK, Driver, FEATURES_OK};
use crate::host::{Host, Line, stored};
use crate::hostile::{contents, driver, memory_file, run_until_idle};

/// The registers of virtio-mmio.
pub const MMIO: Harness = Harness {
    check,
    seeds: random_seeds,
    heap: 512 << 10,
};

const ACTIVE: u32 = DRIVER_OK & !FEATURES_OK;
const AGREED: u32 = FEATURES_OK & !ACKNOWLEDGE_AND_DRIVER;

trait Device: MmioDevice + PollableDevice + Sized {
    fn fresh(memory: Memory, line: Arc<Line>) -> Self;
    fn saved(&self) -> Vec<u8>;
    fn restored(&self, memory: Memory, line: Arc<Line>) -> Result<Self, DeviceError>;
}

fn disk() -> Disk {
    thread_local!(static BASE: Arc<std::fs::File> = memory_file(&[1; 512]).into());
    Disk::read_only(BASE.with(Arc::clone)).unwrap()
}

impl Device for Block {
    fn fresh(memory: Memory, line: Arc<Line>) -> Self {
        Self::new(disk(), "id", memory, line).unwrap()
    }

    fn saved(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.save()).unwrap()
    }

    fn restored(&self, memory: Memory, line: Arc<Line>) -> Result<Self, DeviceError> {
        Self::restore(&stored(&self.save()), disk(), memory, line)
    }
}

impl Device for Vsock {
    fn fresh(memory: Memory, line: Arc<Line>) -> Self {
        Self::new(Arc::<Host>::default(), memory, line).unwrap()
    }

    fn saved(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.save()).unwrap()
    }

    fn restored(&self, memory: Memory, line: Arc<Line>) -> Result<Self, DeviceError> {
        Self::restore(&stored(&self.save()), Arc::<Host>::default(), memory, line)
    }
}

fn check(bytes: &[u8]) -> bool {
    let mut input = Choices(bytes);
    input.pick(&[drive::<Block>, drive::<Vsock>])(input)
}

/// The accesses go on after a fault, as other vCPUs do for a moment.
fn drive<D: Device>(mut input: Choices<'_>) -> bool {
    let mut driver = driver(D::fresh);
    let fresh = driver.device.saved();
    let memory = contents(&driver.memory);
    let mut was_active = false;
    while !input.is_empty() {
        match input.below(16) {
            0 => driver.prepare(driver.offered_features()),
            1 | 2 => read(&driver, &mut input),
            3 => {
                let copy = driver
                    .device
                    .restored(driver.memory.clone(), driver.line.clone())
                    .unwrap();
                assert_eq!(copy.saved(), driver.device.saved());
                driver.device = Arc::new(copy);
            }
            _ => write(&driver, &mut input),
        }
        let status = driver.get(VIRTIO_MMIO_STATUS);
        assert!(status & ACTIVE == 0 || status & AGREED != 0);
        was_active |= status & ACTIVE != 0;
    }
    // No chain was offered, so only zeros can have been written, and only to the used rings.
    assert!(contents(&driver.memory) == memory);
    assert_eq!(driver.line.take(), 0);
    driver.set(VIRTIO_MMIO_STATUS, 0);
    assert_eq!(driver.device.saved(), fresh, "a reset left something");
    was_active
}

fn offset_and_width(input: &mut Choices<'_>) -> (u64, usize) {
    let offset = match input.below(8) {
        0 | 1 => VIRTIO_MMIO_STATUS.into(),
        7 => input.number(2) % MMIO_SIZE,
        _ => 4 * input.below(0x48) as u64,
    };
    (offset, input.mostly(&[4], 1) as usize % 9)
}

/// A read sets each byte, and changes nothing.
fn read<D: Device>(driver: &Driver<D>, input: &mut Choices<'_>) {
    let (offset, width) = offset_and_width(input);
    let before = driver.device.saved();
    let [one, other] = [0, 0xff].map(|old| {
        let mut data = vec![old; width];
        driver.device.read(offset, &mut data);
        data
    });
    assert_eq!((one, driver.device.saved()), (other, before));
}

/// A write that is refused changes nothing.
fn write<D: Device>(driver: &Driver<D>, input: &mut Choices<'_>) {
    let (offset, width) = offset_and_width(input);
    let before = driver.device.saved();
    let statuses = [DRIVER_OK, FEATURES_OK, ACKNOWLEDGE_AND_DRIVER].map(u64::from);
    let others = [0, 1, 2, 16, 256, 4096, area(0), u32::MAX.into()];
    let value = input.mostly(&[&statuses[..], &others].concat(), 8);
    match driver.device.write(offset, &value.to_le_bytes()[..width]) {
        Ok(()) => run_until_idle(&*driver.device).unwrap(),
        Err(DeviceError::Register { .. } | DeviceError::Queue(_)) => {
            assert_eq!(driver.device.saved(), before)
        }
        Err(fault) => panic!("{fault}"),
    }
}
