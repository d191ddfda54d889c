//! Fake drivers that behave as Linux's do: they notify only when the device has asked for it, and
//! look at a queue only after an interrupt. So a lost notification or interrupt stalls a test.

pub mod block;
pub mod queue;
pub mod socket;
pub mod vsock;

use std::sync::Arc;

use spacelet_devices::{DeviceError, Memory, MmioDevice};
use virtio_bindings::virtio_mmio::*;
use vm_memory::GuestAddress;

use self::queue::Queue;
use crate::host::Line;

pub const MEMORY_LEN: u64 = 256 << 20;
pub const EVENT_IDX: u64 = 1 << 29;
/// The status bits `ACKNOWLEDGE` and `DRIVER`.
pub const ACKNOWLEDGE_AND_DRIVER: u32 = 3;
pub const FEATURES_OK: u32 = ACKNOWLEDGE_AND_DRIVER | 8;
pub const DRIVER_OK: u32 = FEATURES_OK | 4;

/// Two adjoining regions, whose border lies inside the first queue's first buffer.
pub fn memory() -> Memory {
    let border = queue::FIRST_BUFFER + 4096;
    let regions = [(0, border), (border, MEMORY_LEN - border)];
    Memory::from_ranges(&regions.map(|(at, len)| (GuestAddress(at), len as usize))).unwrap()
}

/// The part that all drivers share.
pub struct Driver<D> {
    pub device: Arc<D>,
    pub memory: Memory,
    pub line: Arc<Line>,
    pub queues: Vec<Queue>,
}

impl<D: MmioDevice> Driver<D> {
    pub fn new(build: impl FnOnce(Memory, Arc<Line>) -> D) -> Self {
        let memory = memory();
        let line = Arc::<Line>::default();
        Self {
            device: Arc::new(build(memory.clone(), line.clone())),
            memory,
            line,
            queues: Vec::new(),
        }
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut value = [0xaa; 4];
        self.device.read(register.into(), &mut value);
        u32::from_le_bytes(value)
    }

    pub fn try_set(&self, register: u32, value: u32) -> Result<(), DeviceError> {
        self.device.write(register.into(), &value.to_le_bytes())
    }

    pub fn set(&self, register: u32, value: u32) {
        self.try_set(register, value).unwrap();
    }

    pub fn offered_features(&self) -> u64 {
        let mut features = 0;
        for page in [1, 0] {
            self.set(VIRTIO_MMIO_DEVICE_FEATURES_SEL, page);
            features |= u64::from(self.get(VIRTIO_MMIO_DEVICE_FEATURES)) << (32 * page);
        }
        features
    }

    /// Resets the device, and returns whether it accepts `features`.
    pub fn negotiate(&self, features: u64) -> bool {
        self.set(VIRTIO_MMIO_STATUS, 0);
        self.set(VIRTIO_MMIO_STATUS, ACKNOWLEDGE_AND_DRIVER);
        for page in [1, 0] {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            self.set(
                VIRTIO_MMIO_DRIVER_FEATURES,
                (features >> (32 * page)) as u32,
            );
        }
        self.set(VIRTIO_MMIO_STATUS, FEATURES_OK);
        self.get(VIRTIO_MMIO_STATUS) == FEATURES_OK
    }

    /// Negotiates features and sets up the queues, but doesn't set `DRIVER_OK`.
    pub fn prepare(&mut self, features: u64) {
        assert!(self.negotiate(features));
        self.queues.clear();
        for index in 0.. {
            self.set(VIRTIO_MMIO_QUEUE_SEL, index);
            if self.get(VIRTIO_MMIO_QUEUE_NUM_MAX) == 0 {
                break;
            }
            assert_eq!(self.get(VIRTIO_MMIO_QUEUE_READY), 0);
            let queue = Queue::new(self.memory.clone(), index, features & EVENT_IDX != 0);
            self.set(VIRTIO_MMIO_QUEUE_NUM, queue::SIZE.into());
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, queue.descriptors as u32);
            self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, queue.available as u32);
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, queue.used as u32);
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
            self.queues.push(queue);
        }
    }

    pub fn start_with(&mut self, features: u64) {
        self.prepare(features);
        self.set(VIRTIO_MMIO_STATUS, DRIVER_OK);
    }

    pub fn start(&mut self) {
        self.start_with(self.offered_features());
    }

    pub fn try_kick(&mut self, queue: usize) -> Result<(), DeviceError> {
        if self.queues[queue].needs_kick() {
            self.try_set(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32)?;
        }
        Ok(())
    }

    /// Acknowledges an interrupt for the queues, if there is one.
    pub fn interrupted(&self) -> bool {
        if self.line.take() == 0 {
            return false;
        }
        let status = self.get(VIRTIO_MMIO_INTERRUPT_STATUS);
        self.set(VIRTIO_MMIO_INTERRUPT_ACK, status);
        status & 1 != 0
    }
}
