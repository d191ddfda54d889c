//! The queue in which the guest offers buffers for the device's packets.

use super::packet::{HEADER_LEN, Header};
use crate::virtio::{Chain, QUEUE_SIZE, Ring};
use crate::{DeviceError, Memory};

/// The receive queue during one batch. It yields at most `QUEUE_SIZE` buffers, however fast the
/// guest refills the queue.
pub struct ReceiveQueue<'a> {
    ring: &'a mut Ring,
    memory: &'a Memory,
    buffers_left: u16,
}

impl<'a> ReceiveQueue<'a> {
    pub fn new(ring: &'a mut Ring, memory: &'a Memory) -> Self {
        Self {
            ring,
            memory,
            buffers_left: QUEUE_SIZE,
        }
    }

    /// Whether the batch has used all of its buffers. The queue may then hold more, for which the
    /// guest will send no notification.
    pub fn is_exhausted(&self) -> bool {
        self.buffers_left == 0
    }

    /// A buffer with room for a header and some payload, to be delivered or put back.
    pub fn pop(&mut self) -> Result<Option<Chain<'a>>, DeviceError> {
        if self.is_exhausted() {
            return Ok(None);
        }
        let Some(buffer) = self.ring.pop(self.memory)? else {
            return Ok(None);
        };
        if buffer.writable.len() <= HEADER_LEN {
            return Err(DeviceError::Request(
                "a vsock receive buffer too small for data",
            ));
        }
        self.buffers_left -= 1;
        Ok(Some(buffer))
    }

    pub fn undo_pop(&mut self) {
        self.buffers_left += 1;
        self.ring.undo_pop();
    }

    /// Hands over a buffer in which the payload is already in place.
    pub fn deliver(&mut self, buffer: &Chain, header: &Header) -> Result<(), DeviceError> {
        header.write(&buffer.writable);
        self.ring
            .add_used(buffer, HEADER_LEN + header.len as usize, self.memory)
    }
}
