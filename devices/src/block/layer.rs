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
    /// For each extent in order: the gap since the previous extent, then its length, in bytes.
    extents: Vec<(u64, u64)>,
}

/// A saved layer, which any number of disks can share. A clone is cheap.
#[derive(Clone, Debug)]
pub struct FrozenLayer {
    pub(super) file: Arc<File>,
    pub(super) extents: Arc<RangeSet<u64>>,
}

impl LayerMap {
    /// The map of `extents`, which must be in order, disjoint and not empty.
    pub fn from_ranges(extents: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut end = 0;
        let extents = extents.into_iter().map(|range| {
            let gap = range.start - std::mem::replace(&mut end, range.end);
            (gap, range.end - range.start)
        });
        Self {
            extents: extents.collect(),
        }
    }

    /// The extents in order. Fails if an extent is empty or ends beyond `limit`.
    pub fn ranges(&self, limit: u64) -> io::Result<Vec<Range<u64>>> {
        let mut end = 0u64;
        self.extents
            .iter()
            .map(|&(gap, len)| {
                let start = end.saturating_add(gap);
                end = start.saturating_add(len);
                if len == 0 || end > limit {
                    return Err(invalid_data("a layer's map doesn't fit its file"));
                }
                Ok(start..end)
            })
            .collect()
    }
}

impl FrozenLayer {
    /// Pairs a file that [`Block::save_layer`](super::Block::save_layer) wrote with the map that
    /// it returned. The file must never change again.
    pub fn new(file: Arc<File>, map: LayerMap) -> io::Result<Self> {
        let extents = Arc::new(RangeSet::from_iter(map.ranges(file_len(&file)?)?));
        Ok(Self { file, extents })
    }
}

pub(super) fn file_len(file: &File) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}

pub(super) fn invalid_data(problem: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
