//! Counts what the guest writes against an allowance, which is topped up from outside.

use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;

/// Asks whether this many more bytes may be written. The second number is how many bytes the files
/// hold that are deleted but still open. While the guest uses the folder, it is also asked for 0
/// bytes every second.
pub type Reserve = Box<dyn FnMut(u64, u64) -> bool + Send>;

/// What a new entry is taken to cost, and the unit in which writes take space.
pub(crate) const BLOCK_BYTES: u64 = 4096;
const STEP_BYTES: u64 = 4 << 20;
pub(crate) const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Quota {
    reserve: Option<Reserve>,
    allowance: u64,
    reported_at: Instant,
    /// The deleted files' bytes that `reserve` was last told of.
    reported_unlinked: u64,
}

impl Quota {
    pub(crate) fn new(reserve: Option<Reserve>) -> Self {
        Self {
            reserve,
            allowance: 0,
            reported_at: Instant::now(),
            reported_unlinked: 0,
        }
    }

    /// Whether reports must go on even if no request comes, since anyone may delete an open file.
    pub(crate) fn needs_reports(&self, has_open_files: bool) -> bool {
        self.reserve.is_some() && (has_open_files || self.reported_unlinked > 0)
    }

    /// By delaying its answer, the other side can hold the guest still while it measures the folder.
    pub(crate) fn report_if_due(&mut self, unlinked: impl Fn() -> u64) {
        if let Some(reserve) = &mut self.reserve
            && self.reported_at.elapsed() >= REPORT_INTERVAL
        {
            self.reported_unlinked = unlinked();
            reserve(0, self.reported_unlinked);
            self.reported_at = Instant::now();
        }
    }

    /// Nothing is ever refunded, since two guests could both claim a file that they race to delete.
    pub(crate) fn charge(&mut self, bytes: u64, unlinked: impl Fn() -> u64) -> io::Result<()> {
        let Some(reserve) = &mut self.reserve else {
            return Ok(());
        };
        if bytes > self.allowance {
            let missing = bytes - self.allowance;
            self.reported_unlinked = unlinked();
            let granted = [missing.max(STEP_BYTES), missing]
                .into_iter()
                .find(|&wanted| reserve(wanted, self.reported_unlinked))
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
