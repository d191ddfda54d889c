//! The stored form of a transport.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK};

use super::ring::{QueueConfig, Ring};
use super::transport::{DeviceInfo, Registers, Transport};
use crate::{DeviceError, Interrupt, Memory};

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
        let queues = registers
            .queue_configs
            .iter()
            .enumerate()
            .map(|(index, queue_config)| QueueState {
                size: queue_config.size,
                ready: queue_config.ready,
                descriptors: queue_config.descriptors,
                available: queue_config.available,
                used: queue_config.used,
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

    /// Checks the state by the same rules as a driver's register writes. Touches no guest memory
    /// and raises no interrupt.
    pub fn restore(
        state: &TransportState,
        device_info: DeviceInfo,
        memory: &Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Self, DeviceError> {
        let mut transport = Self::new(device_info, interrupt);
        transport.rewind(state, memory).map(|()| transport)
    }

    /// As [`restore`](Self::restore), in place.
    pub fn rewind(&mut self, state: &TransportState, memory: &Memory) -> Result<(), DeviceError> {
        if state.queues.len() != self.device_info.queues {
            return Err(DeviceError::state("it has the wrong number of queues"));
        }
        self.rings.clear();
        self.registers = state.registers();
        self.repeat_interrupt = state.interrupt_status != 0;
        let features_ok = state.status & VIRTIO_CONFIG_S_FEATURES_OK != 0;
        let active = state.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        if (features_ok && !self.accepts_features()) || (active && !features_ok) {
            return Err(DeviceError::state("its features can't have been agreed"));
        }
        if active {
            let positions = state.queues.iter().map(|queue| queue.position);
            self.activate(positions, memory)
                .map_err(DeviceError::state)?;
        }
        Ok(())
    }
}

impl TransportState {
    fn registers(&self) -> Registers {
        let queue_configs = self.queues.iter().map(|queue| QueueConfig {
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
            queue_configs: queue_configs.collect(),
        }
    }
}
