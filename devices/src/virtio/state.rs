//! The stored form of a transport.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK};

use super::ring::{Layout, Ring};
use super::transport::{Model, Registers, Transport};
use crate::{Fault, Interrupt, Memory};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransportState {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    interrupt_status: u32,
    queues: Vec<QueueState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct QueueState {
    size: u32,
    ready: bool,
    descriptors: u64,
    available: u64,
    used: u64,
    position: u16,
}

impl Transport {
    pub fn save(&self) -> TransportState {
        let registers = &self.registers;
        let queues = registers.layouts.iter().enumerate();
        let queues = queues.map(|(index, layout)| QueueState {
            size: layout.size,
            ready: layout.ready,
            descriptors: layout.descriptors,
            available: layout.available,
            used: layout.used,
            position: self.rings.get(index).map_or(0, Ring::position),
        });
        TransportState {
            status: registers.status,
            device_features_page: registers.device_features_page,
            driver_features_page: registers.driver_features_page,
            driver_features: registers.driver_features,
            selected_queue: registers.selected_queue,
            interrupt_status: registers.interrupt_status,
            queues: queues.collect(),
        }
    }

    /// Holds the state to the rules that a driver is held to. Touches no guest memory and raises
    /// no interrupt.
    pub fn restore(
        state: &TransportState,
        model: Model,
        memory: &Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Self, Fault> {
        if state.queues.len() != model.queues {
            return Err(Fault::state("it has the wrong number of queues"));
        }
        let mut transport = Self::new(model, interrupt);
        transport.registers = state.registers();
        transport.repeat_interrupt = state.interrupt_status != 0;
        let agreed = state.status & VIRTIO_CONFIG_S_FEATURES_OK != 0;
        let active = state.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        if (agreed && !transport.accepts_features()) || (active && !agreed) {
            return Err(Fault::state("its features can't have been agreed"));
        }
        if active {
            let positions = state.queues.iter().map(|queue| queue.position);
            transport
                .activate(positions, memory)
                .map_err(Fault::state)?;
        }
        Ok(transport)
    }
}

impl TransportState {
    fn registers(&self) -> Registers {
        let layouts = self.queues.iter().map(|queue| Layout {
            size: queue.size,
            ready: queue.ready,
            descriptors: queue.descriptors,
            available: queue.available,
            used: queue.used,
        });
        Registers {
            status: self.status,
            device_features_page: self.device_features_page,
            driver_features_page: self.driver_features_page,
            driver_features: self.driver_features,
            selected_queue: self.selected_queue,
            interrupt_status: self.interrupt_status,
            layouts: layouts.collect(),
        }
    }
}
