//! Takes what a guest has changed since its start as new layers, and starts one from layers.

use std::cmp::Reverse;
use std::fs::File;
use std::io;

use spacelet_devices::{Block, FrozenLayer, LayerMap};

use super::Vm;
use super::dense::reserve_dense;
use super::memory::{Pages, Ram, bytes_of, pages_of, union};
use super::page_map::{PageMap, Touch};
use crate::error::{During, Error, Result};
use crate::util::lock;
use crate::wire::{Changes, write_enclosure};

/// Each takes up to two of the 65,530 mappings that a process may have by default.
const MOST_MAPPED_RUNS: usize = 8192;
/// A shorter run is cheaper to copy than to map.
const SHORTEST_MAPPED_RUN: usize = 3;

/// All but the first are empty.
pub(crate) struct CaptureFiles {
    pub(crate) page_map: PageMap,
    pub(crate) state: File,
    pub(crate) memory: File,
    pub(crate) changes: File,
    pub(crate) next_top: File,
}

/// A capture that has all it needs but the pause.
pub(crate) struct Prepared {
    files: CaptureFiles,
    /// Where the memory file has huge pages, which are filled whole.
    dense: Vec<Pages>,
}

impl Vm {
    /// The guest runs on. What fails here fails again in the capture, or only makes it slower.
    pub(crate) fn prepare_capture(&self, files: CaptureFiles) -> Prepared {
        let ram = self.shared.bus.platform.ram();
        let written = (files.memory.set_len(self.memory_size))
            .and_then(|()| files.page_map.find(ram, Touch::Written));
        let dense = reserve_dense(ram, &written.unwrap_or_default(), &files.memory);
        Prepared { files, dense }
    }

    /// Leaves the guest paused. The disk's top layer is frozen last, and so only on success.
    pub(crate) fn capture(&self, Prepared { files, dense }: Prepared) -> Result<()> {
        let mut execution = lock(&self.execution);
        self.pause_locked(&mut execution)?;
        self.state(&execution)?.write(&files.state)?;
        let (ram, disk) = (self.shared.bus.platform.ram(), self.writable_disk()?);
        let write = || {
            let written = written_or_dense(ram, &files.page_map, dense)?;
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

/// Searches only between the `dense` runs, which are taken whole.
fn written_or_dense(ram: &Ram, map: &PageMap, dense: Vec<Pages>) -> io::Result<Vec<Pages>> {
    let starts = [0].into_iter().chain(dense.iter().map(|run| run.end));
    let ends = dense.iter().map(|run| run.start).chain([ram.all().end]);
    let mut found = dense.clone();
    for (start, end) in starts.zip(ends) {
        found.extend(map.find_in(ram, &(start..end), Touch::Written)?);
    }
    Ok(union(found))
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
