//! Files that hold some of a disk's bytes, each at its offset on the disk.

use std::fs::File;
use std::io;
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
    pub(super) fn of(held: &RangeSet<u64>) -> Self {
        let mut end = 0;
        let extents = held.iter().map(|range| {
            let gap = range.start - std::mem::replace(&mut end, range.end);
            (gap, range.end - range.start)
        });
        Self {
            extents: extents.collect(),
        }
    }
}

impl FrozenLayer {
    /// Pairs a file that [`Block::save_layer`](super::Block::save_layer) wrote with the map that
    /// it returned. The file must never change again.
    pub fn new(file: Arc<File>, map: LayerMap) -> io::Result<Self> {
        let file_len = file_len(&file)?;
        let mut held = RangeSet::new();
        let mut end = 0u64;
        for (gap, len) in map.extents {
            let start = end.saturating_add(gap);
            end = start.saturating_add(len);
            if len == 0 || end > file_len {
                return Err(misfit("a disk layer's map doesn't fit its file"));
            }
            held.insert(start..end);
        }
        let held = Arc::new(held);
        Ok(Self { file, held })
    }
}

pub(super) fn file_len(file: &File) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}

pub(super) fn misfit(problem: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
