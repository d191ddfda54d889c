//! Files that hold some of a disk's bytes, each at its offset on the disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

/// Which bytes of a disk a saved layer holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerMap {
    /// For each extent in order: the gap since the one before, then its length, in bytes.
    extents: Vec<(u64, u64)>,
}

/// A saved layer, which any number of disks can share. A clone is cheap.
#[derive(Clone, Debug)]
pub struct FrozenLayer {
    pub(super) file: Arc<File>,
    pub(super) held: Arc<RangeSet<u64>>,
}

impl LayerMap {
    /// The map of `held`, which are in order, apart and not empty.
    pub fn of(held: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut end = 0;
        let extents = held.into_iter().map(|range| {
            let gap = range.start - std::mem::replace(&mut end, range.end);
            (gap, range.end - range.start)
        });
        Self {
            extents: extents.collect(),
        }
    }

    /// Its extents in order, unless one is empty or ends beyond `limit`.
    pub fn ranges(&self, limit: u64) -> io::Result<Vec<Range<u64>>> {
        let mut end = 0u64;
        let ranges = self.extents.iter().map(|&(gap, len)| {
            let start = end.saturating_add(gap);
            end = start.saturating_add(len);
            match len == 0 || end > limit {
                true => Err(misfit("a layer's map doesn't fit its file")),
                false => Ok(start..end),
            }
        });
        ranges.collect()
    }
}

impl FrozenLayer {
    /// Pairs a file that [`Block::save_layer`](super::Block::save_layer) wrote with the map that
    /// it returned. The file must never change again.
    pub fn new(file: Arc<File>, map: LayerMap) -> io::Result<Self> {
        let held = Arc::new(RangeSet::from_iter(map.ranges(file_len(&file)?)?));
        Ok(Self { file, held })
    }
}

pub(super) fn file_len(file: &File) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}

pub(super) fn misfit(problem: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
