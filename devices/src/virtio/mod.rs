//! What all virtio devices share: the MMIO transport, split queues and the buffers in them.

mod buffers;
mod ring;
mod state;
mod syscalls;
mod transport;

pub use buffers::Buffers;
pub use ring::{Chain, QUEUE_SIZE, Ring};
pub use state::TransportState;
pub use transport::{DeviceInfo, Transport, WriteEffect};
