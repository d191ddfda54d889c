//! Limits on the size of an image.

use crate::problem::Problem;

/// How much an image may hold. What a later layer replaces or removes still counts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The unpacked size of all layers; 32 GiB by default.
    pub bytes: u64,
    /// The number of files, folders and links in all layers; 2,000,000 by default.
    pub entries: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            bytes: 32 << 30,
            entries: 2_000_000,
        }
    }
}

/// What has been used of some [`Limits`].
#[derive(Debug)]
pub(crate) struct Budget {
    limits: Limits,
    bytes: u64,
    entries: u64,
}

impl Budget {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            bytes: 0,
            entries: 0,
        }
    }

    /// Counts more entries and bytes, and fails once either is past its limit.
    pub(crate) fn charge(&mut self, entries: u64, bytes: u64) -> Result<(), Problem> {
        self.entries = self.entries.saturating_add(entries);
        self.bytes = self.bytes.saturating_add(bytes);
        let Limits { bytes, entries } = self.limits;
        if self.entries > entries {
            return Err(format!("it is past the limit of {entries} files"));
        }
        if self.bytes > bytes {
            return Err(format!(
                "it unpacks to more than the limit of {bytes} bytes"
            ));
        }
        Ok(())
    }
}
