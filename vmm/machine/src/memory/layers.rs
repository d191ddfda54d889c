//! Applies the layers of earlier captures to a guest's memory.

use std::cmp::Reverse;
use std::fs::File;
use std::io;

use spacelet_devices::LayerMap;

use super::ram::Ram;
use crate::pages::pages_of;

/// Each run takes up to two of the 65,530 mappings that a process may have by default.
const MAX_MAPPED_RUNS: usize = 8192;
/// A shorter run is cheaper to copy than to map.
const MIN_MAPPED_RUN_PAGES: usize = 3;

impl Ram {
    /// Applies `layers` to memory that no guest is using yet. No two layers may hold the same page.
    pub fn apply_layers(&self, layers: &[(File, LayerMap)]) -> io::Result<()> {
        let mut runs = Vec::new();
        for (file, map) in layers {
            let ranges = map.ranges(file.metadata()?.len())?;
            runs.extend(ranges.iter().map(|bytes| (pages_of(bytes), file)));
        }
        runs.sort_by_key(|(pages, _)| Reverse(pages.len()));
        let long_runs = runs.partition_point(|(pages, _)| pages.len() >= MIN_MAPPED_RUN_PAGES);
        let (mapped, copied) = runs.split_at(long_runs.min(MAX_MAPPED_RUNS));
        for (pages, file) in mapped {
            self.map_private(pages, file)?;
        }
        copied
            .iter()
            .try_for_each(|(pages, file)| self.read_from(pages, file))
    }
}
