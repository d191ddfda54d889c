//! Lays the layers of earlier captures over a guest's memory.

use std::cmp::Reverse;
use std::fs::File;
use std::io;

use spacelet_devices::LayerMap;

use super::Ram;
use crate::pages::{bytes_of, pages_of};

/// Each takes up to two of the 65,530 mappings that a process may have by default.
const MOST_MAPPED_RUNS: usize = 8192;
/// A shorter run is cheaper to copy than to map.
const SHORTEST_MAPPED_RUN: usize = 3;

impl Ram {
    /// Lays `layers`, of which no two hold the same page, over memory that no guest has yet.
    pub fn lay(&self, layers: &[(File, LayerMap)]) -> io::Result<()> {
        let mut runs = Vec::new();
        for (file, map) in layers {
            let ranges = map.ranges(file.metadata()?.len())?;
            runs.extend(ranges.iter().map(|bytes| (pages_of(bytes), file)));
        }
        runs.sort_by_key(|(pages, _)| Reverse(pages.len()));
        let long = runs.partition_point(|(pages, _)| pages.len() >= SHORTEST_MAPPED_RUN);
        let (mapped, copied) = runs.split_at(long.min(MOST_MAPPED_RUNS));
        for (pages, file) in mapped {
            self.overlay(pages, file, bytes_of(pages).start)?;
        }
        (copied.iter()).try_for_each(|(pages, file)| self.read_from(pages, file))
    }
}
