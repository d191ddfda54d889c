//! Takes what a guest has changed since its start as new layers, and starts one from layers.

use std::cmp::Reverse;
use std::fs::File;
use std::io;

use spacelet_devices::{Block, FrozenLayer, LayerMap};

use super::Vm;
use super::memory::{Ram, bytes_of, pages_of};
use super::page_map::{PageMap, Touch};
use crate::error::{During, Error, Result};
use crate::util::lock;
use crate::wire::{Changes, write_enclosure};

/// Each takes up to two of the 65,530 mappings that a process may have by default.
const MOST_MAPPED_RUNS: usize = 8192;
/// A shorter run is cheaper to copy than to map.
const SHORTEST_MAPPED_RUN: usize = 2;

/// All but the first are empty.
pub(crate) struct CaptureFiles {
    pub(crate) page_map: PageMap,
    pub(crate) state: File,
    pub(crate) memory: File,
    pub(crate) changes: File,
    pub(crate) next_top: File,
}

impl Vm {
    /// Leaves the guest paused. The disk's top layer is frozen last, and so only on success.
    pub(crate) fn capture(&self, files: CaptureFiles) -> Result<()> {
        let mut execution = lock(&self.execution);
        self.pause_locked(&mut execution)?;
        self.state(&execution)?.write(&files.state)?;
        let (ram, disk) = (self.shared.bus.platform.ram(), self.writable_disk()?);
        let write = || {
            let written = files.page_map.find(ram, Touch::Written)?;
            files.memory.set_len(self.memory_size)?;
            (written.iter()).try_for_each(|pages| ram.write_to(pages, &files.memory))?;
            let changes = Changes {
                memory: LayerMap::of(written.iter().map(bytes_of)),
                disk: disk.top_map(),
            };
            write_enclosure(&changes, &files.changes)
        };
        write().during("capture the guest's memory")?;
        disk.freeze_top(files.next_top);
        Ok(())
    }

    /// Replaces the writable disk's frozen layers.
    pub(crate) fn restack(&self, layers: Vec<FrozenLayer>) -> Result<()> {
        (self.writable_disk()?.restack(layers)).during("lay changes on a disk")
    }

    fn writable_disk(&self) -> Result<&Block> {
        let found = self.shared.bus.disks.iter().find(|disk| disk.writable);
        (found.map(|disk| &disk.device)).ok_or_else(|| Error::invalid("a disk", "is missing"))
    }
}

impl Ram {
    /// Lays `layers`, of which no two hold the same page, over memory that no guest has yet.
    pub(crate) fn lay(&self, layers: &[(File, LayerMap)]) -> io::Result<()> {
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
