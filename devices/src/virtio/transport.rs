//! The registers of virtio-mmio, version 2.

use std::sync::Arc;

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::ring::{Layout, QUEUE_SIZE, Ring};
use crate::{Fault, Interrupt, Memory};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"SPCL");
const MODERN: u64 = 1 << VIRTIO_F_VERSION_1;
const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
const COMMON_FEATURES: u64 = MODERN | EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// What sets one kind of device apart.
pub struct Model {
    pub device_id: u32,
    /// Offered besides those that all devices have.
    pub features: u64,
    pub queues: usize,
    /// The configuration space, which never changes.
    pub config: Vec<u8>,
}

/// What a register write asks of the device.
pub enum Event {
    None,
    /// A queue may have new chains.
    Notified,
    /// The driver has reset the device while it was active.
    Stopped,
}

/// What a reset clears.
#[derive(Default)]
pub(super) struct Registers {
    pub status: u32,
    pub device_features_page: u32,
    pub driver_features_page: u32,
    pub driver_features: u64,
    pub selected_queue: u32,
    pub interrupt_status: u32,
    pub layouts: Vec<Layout>,
}

/// One device's registers and queues.
pub struct Transport {
    pub(super) model: Model,
    pub(super) registers: Registers,
    /// Empty until the driver activates the device.
    pub(super) rings: Vec<Ring>,
    /// An edge raised just before a save may never have reached the interrupt controller.
    pub(super) repeat_interrupt: bool,
    interrupt: Arc<dyn Interrupt>,
}

impl Transport {
    pub fn new(model: Model, interrupt: Arc<dyn Interrupt>) -> Self {
        let mut transport = Self {
            model,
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
            || self.rings.iter().any(|ring| ring.has_unfinished(memory))
    }

    /// Raises one interrupt for all chains finished since the last call, if the driver wants it.
    pub fn announce(&mut self, memory: &Memory) -> Result<(), Fault> {
        let mut wanted = std::mem::take(&mut self.repeat_interrupt);
        for ring in &mut self.rings {
            wanted |= ring.wants_interrupt(memory)?;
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
            let config = self.model.config.iter().skip(start as usize);
            data.iter_mut()
                .zip(config)
                .for_each(|(to, from)| *to = *from);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset as u32).to_le_bytes());
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8], memory: &Memory) -> Result<Event, Fault> {
        if offset >= VIRTIO_MMIO_CONFIG.into() {
            return Ok(Event::None);
        }
        let offset = offset as u32;
        let value = (data.try_into().map(u32::from_le_bytes))
            .map_err(|_| refuse(offset, "isn't four bytes wide"))?;
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => return Ok(Event::Notified),
            VIRTIO_MMIO_STATUS => return self.set_status(value, memory),
            VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupt_status &= !value,
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES => self.set_features(value)?,
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
            VIRTIO_MMIO_SHM_SEL => {}
            _ => self.set_layout(offset, value)?,
        }
        Ok(Event::None)
    }

    fn register(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let layout = registers.layouts.get(registers.selected_queue as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.model.device_id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_page {
                page @ (0 | 1) => (self.offered_features() >> (32 * page)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => layout.map_or(0, |_| QUEUE_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => layout.is_some_and(|layout| layout.ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt_status,
            VIRTIO_MMIO_STATUS => registers.status,
            // All ones means that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn offered_features(&self) -> u64 {
        COMMON_FEATURES | self.model.features
    }

    pub(super) fn accepts_features(&self) -> bool {
        let features = self.registers.driver_features;
        features & MODERN != 0 && features & !self.offered_features() == 0
    }

    fn set_features(&mut self, value: u32) -> Result<(), Fault> {
        let registers = &mut self.registers;
        if registers.status & VIRTIO_CONFIG_S_FEATURES_OK != 0 {
            let problem = "changes features that are already agreed";
            return Err(refuse(VIRTIO_MMIO_DRIVER_FEATURES, problem));
        }
        if let page @ (0 | 1) = registers.driver_features_page {
            set_half(&mut registers.driver_features, page, value);
        }
        Ok(())
    }

    fn set_layout(&mut self, offset: u32, value: u32) -> Result<(), Fault> {
        if !self.rings.is_empty() {
            return Err(refuse(offset, "isn't allowed while the device is active"));
        }
        let registers = &mut self.registers;
        let layout = (registers.layouts.get_mut(registers.selected_queue as usize))
            .ok_or(refuse(offset, "is for a queue that doesn't exist"))?;
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => layout.size = value,
            VIRTIO_MMIO_QUEUE_READY => layout.ready = value == 1,
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut layout.descriptors, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut layout.descriptors, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut layout.available, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut layout.available, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut layout.used, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut layout.used, 1, value),
            _ => return Err(refuse(offset, "finds nothing writable there")),
        }
        Ok(())
    }

    fn set_status(&mut self, mut status: u32, memory: &Memory) -> Result<Event, Fault> {
        let was_active = !self.rings.is_empty();
        if status == 0 {
            self.reset();
            return Ok(if was_active {
                Event::Stopped
            } else {
                Event::None
            });
        }
        if self.registers.status & !status != 0 {
            return Err(refuse(VIRTIO_MMIO_STATUS, "clears a bit without a reset"));
        }
        if !self.accepts_features() {
            // The driver reads the status back to learn of the refusal.
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        let activates = !was_active && status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        if activates {
            if status & VIRTIO_CONFIG_S_FEATURES_OK == 0 {
                let problem = "activates the device before features are agreed";
                return Err(refuse(VIRTIO_MMIO_STATUS, problem));
            }
            self.activate(std::iter::repeat(0), memory)?;
        }
        self.registers.status = status;
        Ok(if activates {
            Event::Notified
        } else {
            Event::None
        })
    }

    pub(super) fn activate(
        &mut self,
        positions: impl Iterator<Item = u16>,
        memory: &Memory,
    ) -> Result<(), Fault> {
        let event_idx = self.registers.driver_features & EVENT_IDX != 0;
        self.rings = (self.registers.layouts.iter().zip(positions))
            .map(|(&layout, position)| Ring::new(layout, position, event_idx, memory))
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    fn reset(&mut self) {
        self.rings.clear();
        self.repeat_interrupt = false;
        self.registers = Registers {
            layouts: vec![Layout::default(); self.model.queues],
            ..Registers::default()
        };
    }
}

fn refuse(offset: u32, problem: &'static str) -> Fault {
    let offset = offset.into();
    Fault::Register { offset, problem }
}

/// Sets the low (0) or high (1) half of `whole`.
fn set_half(whole: &mut u64, half: u32, value: u32) {
    let shift = 32 * half;
    *whole = *whole & !(u64::from(u32::MAX) << shift) | u64::from(value) << shift;
}
