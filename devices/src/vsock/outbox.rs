//! The guest's receive queue, as a place to put packets.

use super::packet::{HEADER_LEN, Header};
use crate::virtio::{Chain, QUEUE_SIZE, Ring};
use crate::{Fault, Memory};

/// Gives out at most a queue's worth of buffers, however fast the guest refills it.
pub struct Outbox<'a> {
    ring: &'a mut Ring,
    memory: &'a Memory,
    allowance: u16,
}

impl<'a> Outbox<'a> {
    pub fn new(ring: &'a mut Ring, memory: &'a Memory) -> Self {
        Self {
            ring,
            memory,
            allowance: QUEUE_SIZE,
        }
    }

    /// Whether buffers may have been held back, of which the guest will give no notice.
    pub fn is_spent(&self) -> bool {
        self.allowance == 0
    }

    /// A buffer with room for a header and some payload, to be delivered or put back.
    pub fn take(&mut self) -> Result<Option<Chain<'a>>, Fault> {
        if self.is_spent() {
            return Ok(None);
        }
        let Some(buffer) = self.ring.pop(self.memory)? else {
            return Ok(None);
        };
        if buffer.writable.len() <= HEADER_LEN {
            return Err(Fault::Request("a vsock receive buffer too small for data"));
        }
        self.allowance -= 1;
        Ok(Some(buffer))
    }

    pub fn put_back(&mut self) {
        self.allowance += 1;
        self.ring.put_back();
    }

    /// Hands over a buffer in which the payload is already in place.
    pub fn deliver(&mut self, buffer: &Chain, header: &Header) -> Result<(), Fault> {
        header.write(&buffer.writable);
        (self.ring).finish(buffer, HEADER_LEN + header.len as usize, self.memory)
    }
}
