//! One active split queue.

use std::sync::atomic::Ordering;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::GuestMemoryBackend;

use super::Buffers;
use crate::{DeviceError, Memory};

/// The most entries in a queue, and the most descriptors in a chain.
pub const QUEUE_SIZE: u16 = 256;

/// A queue's settings, as the driver wrote them and not yet checked.
#[derive(Clone, Copy, Default)]
pub struct QueueConfig {
    pub size: u32,
    pub ready: bool,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// A queue whose settings have been checked.
pub struct Ring {
    queue: Queue,
    /// Whether chains were added to the used ring since the last call of `needs_interrupt`.
    has_new_used: bool,
}

/// A descriptor chain, walked once and found to be whole and inside guest memory.
pub struct Chain<'a> {
    head: u16,
    pub readable: Buffers<'a>,
    pub writable: Buffers<'a>,
}

impl Ring {
    /// `position` counts the chains that were popped and added to the used ring so far.
    pub fn new(
        queue_config: QueueConfig,
        position: u16,
        event_idx: bool,
        memory: &Memory,
    ) -> Result<Self, DeviceError> {
        let queue = Queue::try_from(QueueState {
            max_size: QUEUE_SIZE,
            next_avail: position,
            next_used: position,
            event_idx_enabled: event_idx,
            size: queue_config.size.try_into().unwrap_or(u16::MAX),
            ready: queue_config.ready,
            desc_table: queue_config.descriptors,
            avail_ring: queue_config.available,
            used_ring: queue_config.used,
        })
        .map_err(DeviceError::queue)?;
        if !queue.is_valid(memory) {
            return Err(DeviceError::queue("it isn't ready, or lies outside memory"));
        }
        Ok(Self {
            queue,
            has_new_used: false,
        })
    }

    /// The used ring's index. A chain that was popped but is not yet used doesn't count, so a
    /// restored queue yields it again.
    pub fn position(&self) -> u16 {
        self.queue.next_used()
    }

    /// Whether the driver has made chains available that are not yet in the used ring.
    pub fn has_pending_chains(&self, memory: &Memory) -> bool {
        !self
            .queue
            .avail_idx(memory, Ordering::Acquire)
            .is_ok_and(|index| index.0 == self.position())
    }

    /// Takes the next chain. After `None`, the driver will notify the device of its next chain.
    pub fn pop<'a>(&mut self, memory: &'a Memory) -> Result<Option<Chain<'a>>, DeviceError> {
        let mut next = self.queue.iter(memory).map_err(DeviceError::queue)?.next();
        if next.is_none() && self.enable_notification(memory)? {
            next = self.queue.iter(memory).map_err(DeviceError::queue)?.next();
        }
        next.map(|chain| Chain::walk(chain, memory)).transpose()
    }

    /// Asks the driver to notify the device of its next chain, and returns whether a chain is
    /// already available. The driver may send no notification for that chain.
    pub fn enable_notification(&mut self, memory: &Memory) -> Result<bool, DeviceError> {
        self.queue
            .enable_notification(memory)
            .map_err(DeviceError::queue)
    }

    /// Undoes the latest [`pop`](Self::pop).
    pub fn undo_pop(&mut self) {
        self.queue.go_to_previous_position();
    }

    /// Hands a chain back to the driver. Chains must come in the order in which they were popped.
    pub fn add_used(
        &mut self,
        chain: &Chain,
        written: usize,
        memory: &Memory,
    ) -> Result<(), DeviceError> {
        self.has_new_used = true;
        // The walk keeps a chain under 4 GiB.
        self.queue
            .add_used(memory, chain.head, written as u32)
            .map_err(DeviceError::queue)
    }

    /// Whether the driver wants an interrupt for the chains used since the last call.
    pub fn needs_interrupt(&mut self, memory: &Memory) -> Result<bool, DeviceError> {
        Ok(std::mem::take(&mut self.has_new_used)
            && self
                .queue
                .needs_notification(memory)
                .map_err(DeviceError::queue)?)
    }
}

impl<'a> Chain<'a> {
    fn walk(
        descriptors: DescriptorChain<&'a Memory>,
        memory: &'a Memory,
    ) -> Result<Self, DeviceError> {
        let mut chain = Self {
            head: descriptors.head_index(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        for descriptor in descriptors.take(QUEUE_SIZE.into()) {
            let buffers = if descriptor.is_write_only() {
                &mut chain.writable
            } else if chain.writable.len() == 0 {
                &mut chain.readable
            } else {
                return Err(DeviceError::Request(
                    "a readable buffer after a writable one",
                ));
            };
            for slice in memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                buffers
                    .push(slice.map_err(|_| DeviceError::Request("a buffer outside its memory"))?);
            }
            if !descriptor.has_next() {
                return Ok(chain);
            }
        }
        // virtio-queue's iterator just stops at whatever it can't follow.
        Err(DeviceError::Request(
            "a descriptor chain that is broken, loops, or exceeds 256 descriptors or 4 GiB",
        ))
    }
}
