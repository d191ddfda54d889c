//! Counts what the guest writes against an allowance, which is topped up from outside.

use std::io;

use rustix::io::Errno;

/// Asks whether this many more bytes may be written. The second number is how many bytes the files
/// hold that are deleted but still open.
pub type Reserve = Box<dyn FnMut(u64, u64) -> bool + Send>;

/// What a new entry is taken to cost, and the unit in which writes take space.
pub(crate) const BLOCK_BYTES: u64 = 4096;
const STEP_BYTES: u64 = 4 << 20;

pub(crate) struct Quota {
    reserve: Option<Reserve>,
    allowance: u64,
}

impl Quota {
    pub(crate) fn new(reserve: Option<Reserve>) -> Self {
        Self {
            reserve,
            allowance: 0,
        }
    }

    /// Nothing is ever refunded, since two guests could both claim a file that they race to delete.
    pub(crate) fn charge(&mut self, bytes: u64, unlinked: impl Fn() -> u64) -> io::Result<()> {
        let Some(reserve) = &mut self.reserve else {
            return Ok(());
        };
        if bytes > self.allowance {
            let missing = bytes - self.allowance;
            let unlinked = unlinked();
            let granted = [missing.max(STEP_BYTES), missing]
                .into_iter()
                .find(|&wanted| reserve(wanted, unlinked))
                .ok_or(Errno::DQUOT)?;
            self.allowance = self.allowance.saturating_add(granted);
        }
        self.allowance -= bytes;
        Ok(())
    }
}

/// The size of the blocks that a write touches.
pub(crate) fn bytes_touched(offset: u64, length: u64) -> u64 {
    let end = (offset % BLOCK_BYTES).saturating_add(length);
    end.div_ceil(BLOCK_BYTES).saturating_mul(BLOCK_BYTES)
}
