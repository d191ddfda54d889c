//! The registers of virtio-mmio, version 2.

use std::sync::Arc;

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::ring::{QUEUE_SIZE, QueueConfig, Ring};
use crate::{DeviceError, Interrupt, Memory};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"SPCL");
const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
const COMMON_FEATURES: u64 = VERSION_1 | EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// The fixed properties of one kind of device.
pub struct DeviceInfo {
    pub device_id: u32,
    /// The features that it offers besides `COMMON_FEATURES`.
    pub features: u64,
    pub queues: usize,
    /// The configuration space, which never changes.
    pub config: Vec<u8>,
}

/// What a register write asks of the device.
pub enum WriteEffect {
    None,
    /// A queue may have new chains.
    Notified,
    /// The driver has reset the device while it was active.
    Reset,
}

/// The registers that a driver writes. A reset clears them.
#[derive(Default)]
pub(super) struct Registers {
    pub status: u32,
    pub device_features_page: u32,
    pub driver_features_page: u32,
    pub driver_features: u64,
    pub selected_queue: u32,
    pub interrupt_status: u32,
    pub queue_configs: Vec<QueueConfig>,
}

/// One device's registers and queues.
pub struct Transport {
    pub(super) device_info: DeviceInfo,
    pub(super) registers: Registers,
    /// Empty until the driver activates the device.
    pub(super) rings: Vec<Ring>,
    /// Whether to raise the interrupt again after a restore. An edge raised just before a save may
    /// never have reached the interrupt controller.
    pub(super) repeat_interrupt: bool,
    interrupt: Arc<dyn Interrupt>,
}

impl Transport {
    pub fn new(device_info: DeviceInfo, interrupt: Arc<dyn Interrupt>) -> Self {
        let mut transport = Self {
            device_info,
            registers: Registers::default(),
            rings: Vec::new(),
            repeat_interrupt: false,
            interrupt,
        };
        transport.reset();
        transport
    }

    /// A queue, if the device is active.
    pub fn ring(&mut self, index: usize) -> Option<&mut Ring> {
        self.rings.get_mut(index)
    }

    /// Whether a device restored from this moment would have work without being notified.
    pub fn is_busy(&self, memory: &Memory) -> bool {
        self.registers.interrupt_status != 0
            || self
                .rings
                .iter()
                .any(|ring| ring.has_pending_chains(memory))
    }

    /// Raises one interrupt for all chains used since the last call, if the driver wants it.
    pub fn interrupt_if_needed(&mut self, memory: &Memory) -> Result<(), DeviceError> {
        let mut wanted = std::mem::take(&mut self.repeat_interrupt);
        for ring in &mut self.rings {
            wanted |= ring.needs_interrupt(memory)?;
        }
        if wanted {
            self.registers.interrupt_status |= VIRTIO_MMIO_INT_VRING;
            self.interrupt.trigger();
        }
        Ok(())
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            let config = self.device_info.config.iter().skip(start as usize);
            for (to, from) in data.iter_mut().zip(config) {
                *to = *from;
            }
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset as u32).to_le_bytes());
        }
    }

    pub fn write(
        &mut self,
        offset: u64,
        data: &[u8],
        memory: &Memory,
    ) -> Result<WriteEffect, DeviceError> {
        if offset >= VIRTIO_MMIO_CONFIG.into() {
            return Ok(WriteEffect::None);
        }
        let offset = offset as u32;
        let value = data
            .try_into()
            .map(u32::from_le_bytes)
            .map_err(|_| invalid_write(offset, "isn't four bytes wide"))?;
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => return Ok(WriteEffect::Notified),
            VIRTIO_MMIO_STATUS => return self.set_status(value, memory),
            VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupt_status &= !value,
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES => self.set_features(value)?,
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
            VIRTIO_MMIO_SHM_SEL => {}
            _ => self.set_queue_config(offset, value)?,
        }
        Ok(WriteEffect::None)
    }

    fn register(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue_config = registers
            .queue_configs
            .get(registers.selected_queue as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.device_info.device_id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_page {
                page @ (0 | 1) => (self.offered_features() >> (32 * page)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX if queue_config.is_some() => QUEUE_SIZE.into(),
            VIRTIO_MMIO_QUEUE_READY => queue_config
                .is_some_and(|queue_config| queue_config.ready)
                .into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt_status,
            VIRTIO_MMIO_STATUS => registers.status,
            // All ones means that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn offered_features(&self) -> u64 {
        COMMON_FEATURES | self.device_info.features
    }

    pub(super) fn accepts_features(&self) -> bool {
        let features = self.registers.driver_features;
        features & VERSION_1 != 0 && features & !self.offered_features() == 0
    }

    fn set_features(&mut self, value: u32) -> Result<(), DeviceError> {
        let registers = &mut self.registers;
        if registers.status & VIRTIO_CONFIG_S_FEATURES_OK != 0 {
            return Err(invalid_write(
                VIRTIO_MMIO_DRIVER_FEATURES,
                "changes features that are already agreed",
            ));
        }
        if let page @ (0 | 1) = registers.driver_features_page {
            set_half(&mut registers.driver_features, page, value);
        }
        Ok(())
    }

    fn set_queue_config(&mut self, offset: u32, value: u32) -> Result<(), DeviceError> {
        if !self.rings.is_empty() {
            return Err(invalid_write(
                offset,
                "isn't allowed while the device is active",
            ));
        }
        let registers = &mut self.registers;
        let queue_config = registers
            .queue_configs
            .get_mut(registers.selected_queue as usize)
            .ok_or(invalid_write(offset, "is for a queue that doesn't exist"))?;
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => queue_config.size = value,
            VIRTIO_MMIO_QUEUE_READY => queue_config.ready = value == 1,
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue_config.descriptors, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue_config.descriptors, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue_config.available, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue_config.available, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue_config.used, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue_config.used, 1, value),
            _ => return Err(invalid_write(offset, "finds nothing writable there")),
        }
        Ok(())
    }

    fn set_status(&mut self, mut status: u32, memory: &Memory) -> Result<WriteEffect, DeviceError> {
        let was_active = !self.rings.is_empty();
        if status == 0 {
            self.reset();
            return Ok(if was_active {
                WriteEffect::Reset
            } else {
                WriteEffect::None
            });
        }
        if self.registers.status & !status != 0 {
            return Err(invalid_write(
                VIRTIO_MMIO_STATUS,
                "clears a bit without a reset",
            ));
        }
        if !self.accepts_features() {
            // The driver reads the status back to learn of the refusal.
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        if was_active || status & VIRTIO_CONFIG_S_DRIVER_OK == 0 {
            self.registers.status = status;
            return Ok(WriteEffect::None);
        }
        if status & VIRTIO_CONFIG_S_FEATURES_OK == 0 {
            return Err(invalid_write(
                VIRTIO_MMIO_STATUS,
                "activates the device before features are agreed",
            ));
        }
        self.activate(std::iter::repeat(0), memory)?;
        self.registers.status = status;
        Ok(WriteEffect::Notified)
    }

    pub(super) fn activate(
        &mut self,
        positions: impl Iterator<Item = u16>,
        memory: &Memory,
    ) -> Result<(), DeviceError> {
        let event_idx = self.registers.driver_features & EVENT_IDX != 0;
        self.rings = self
            .registers
            .queue_configs
            .iter()
            .zip(positions)
            .map(|(&queue_config, position)| Ring::new(queue_config, position, event_idx, memory))
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    fn reset(&mut self) {
        self.rings.clear();
        self.repeat_interrupt = false;
        self.registers = Registers {
            queue_configs: vec![QueueConfig::default(); self.device_info.queues],
            ..Registers::default()
        };
    }
}

fn invalid_write(offset: u32, problem: &'static str) -> DeviceError {
    DeviceError::Register {
        offset: offset.into(),
        problem,
    }
}

/// Sets the low (0) or high (1) half of `whole`.
fn set_half(whole: &mut u64, half: u32, value: u32) {
    let shift = 32 * half;
    *whole = *whole & !(u64::from(u32::MAX) << shift) | u64::from(value) << shift;
}
