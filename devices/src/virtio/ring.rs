//! One active split queue.

use std::sync::atomic::Ordering;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::GuestMemoryBackend;

use super::Buffers;
use crate::{Fault, Memory};

/// The most entries in a queue, and the most descriptors in a chain.
pub const QUEUE_SIZE: u16 = 256;

/// A queue's settings, as the driver wrote them and not yet checked.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub size: u32,
    pub ready: bool,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// A queue whose settings have been checked.
pub struct Ring {
    queue: Queue,
    /// Whether chains were finished since the driver's wish for an interrupt was last read.
    unannounced: bool,
}

/// A descriptor chain, walked once and found to be whole and inside guest memory.
pub struct Chain<'a> {
    head: u16,
    pub readable: Buffers<'a>,
    pub writable: Buffers<'a>,
}

impl Ring {
    /// `position` counts the chains taken and finished so far.
    pub fn new(
        layout: Layout,
        position: u16,
        event_idx: bool,
        memory: &Memory,
    ) -> Result<Self, Fault> {
        let queue = Queue::try_from(QueueState {
            max_size: QUEUE_SIZE,
            next_avail: position,
            next_used: position,
            event_idx_enabled: event_idx,
            size: layout.size.try_into().unwrap_or(u16::MAX),
            ready: layout.ready,
            desc_table: layout.descriptors,
            avail_ring: layout.available,
            used_ring: layout.used,
        })
        .map_err(Fault::queue)?;
        if !queue.is_valid(memory) {
            return Err(Fault::queue("it isn't ready, or lies outside memory"));
        }
        Ok(Self {
            queue,
            unannounced: false,
        })
    }

    /// A chain that was taken but not finished doesn't count, so a restored queue yields it again.
    pub fn position(&self) -> u16 {
        self.queue.next_used()
    }

    /// Whether the driver has offered chains that aren't finished.
    pub fn has_unfinished(&self, memory: &Memory) -> bool {
        let offered = self.queue.avail_idx(memory, Ordering::Acquire);
        !offered.is_ok_and(|offered| offered.0 == self.position())
    }

    /// Takes the next chain. After `None`, the driver will notify the device of its next one.
    pub fn pop<'a>(&mut self, memory: &'a Memory) -> Result<Option<Chain<'a>>, Fault> {
        let mut next = self.queue.iter(memory).map_err(Fault::queue)?.next();
        if next.is_none() && self.ask_for_notice(memory)? {
            next = self.queue.iter(memory).map_err(Fault::queue)?.next();
        }
        next.map(|chain| Chain::walk(chain, memory)).transpose()
    }

    /// Asks the driver to notify the device of its next chain, and tells whether one is already
    /// there, for which no notice may come.
    pub fn ask_for_notice(&mut self, memory: &Memory) -> Result<bool, Fault> {
        self.queue.enable_notification(memory).map_err(Fault::queue)
    }

    /// Undoes the latest [`pop`](Self::pop).
    pub fn put_back(&mut self) {
        self.queue.go_to_previous_position();
    }

    /// Hands a chain back to the driver. Chains are finished in the order in which they were taken.
    pub fn finish(&mut self, chain: &Chain, written: usize, memory: &Memory) -> Result<(), Fault> {
        self.unannounced = true;
        // The walk keeps a chain under 4 GiB.
        let result = self.queue.add_used(memory, chain.head, written as u32);
        result.map_err(Fault::queue)
    }

    /// Whether the driver wants an interrupt for the chains finished since the last call.
    pub fn wants_interrupt(&mut self, memory: &Memory) -> Result<bool, Fault> {
        Ok(std::mem::take(&mut self.unannounced)
            && (self.queue.needs_notification(memory)).map_err(Fault::queue)?)
    }
}

impl<'a> Chain<'a> {
    fn walk(descriptors: DescriptorChain<&'a Memory>, memory: &'a Memory) -> Result<Self, Fault> {
        let mut chain = Self {
            head: descriptors.head_index(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        for descriptor in descriptors.take(QUEUE_SIZE.into()) {
            let buffers = match descriptor.is_write_only() {
                true => &mut chain.writable,
                false if chain.writable.len() == 0 => &mut chain.readable,
                false => return Err(Fault::Request("a readable buffer after a writable one")),
            };
            for piece in memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                buffers.push(piece.map_err(|_| Fault::Request("a buffer outside its memory"))?);
            }
            if !descriptor.has_next() {
                return Ok(chain);
            }
        }
        // virtio-queue's iterator just stops at whatever it can't follow.
        Err(Fault::Request(
            "a descriptor chain that is broken, loops, or exceeds 256 descriptors or 4 GiB",
        ))
    }
}
