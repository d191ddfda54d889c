//! Takes what a guest has changed since its start as new layers, and starts one from layers.

use std::cmp::Reverse;
use std::fs::File;
use std::io;

use spacelet_devices::{Block, FrozenLayer, LayerMap};

use super::Vm;
use super::dense::reserve_dense;
use super::growth::Growth;
use super::memory::{Pages, Ram, bytes_of, pages_of, union};
use super::page_map::{PageMap, Touch};
use crate::StopReason;
use crate::error::{During, Error, Result};
use crate::util::lock;
use crate::wire::{Changes, write_enclosure};

/// Each takes up to two of the 65,530 mappings that a process may have by default.
const MOST_MAPPED_RUNS: usize = 8192;
/// A shorter run is cheaper to copy than to map.
const SHORTEST_MAPPED_RUN: usize = 3;

/// All but the first two are empty.
pub(crate) struct CaptureFiles {
    pub(crate) page_map: PageMap,
    /// The disk's top layer, for reading only.
    pub(crate) top: File,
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
    pub(crate) fn prepare_capture(&self, files: CaptureFiles, growth: &Growth) -> Prepared {
        let ram = self.shared.bus.platform.ram();
        let written = (files.memory.set_len(self.memory_size))
            .and_then(|()| written_or_dense(ram, &files.page_map, growth, Vec::new()));
        let dense = reserve_dense(ram, &written.unwrap_or_default(), &files.memory);
        Prepared { files, dense }
    }

    /// Leaves the guest paused. The growth and the disk's top layer are frozen last, and so only on
    /// success. After any error but [`Error::Io`], the guest can't go on.
    pub(crate) fn capture(
        &self,
        Prepared { files, dense }: Prepared,
        growth: &mut Growth,
    ) -> Result<()> {
        const ACTION: &str = "capture the guest's memory";
        let mut execution = lock(&self.execution);
        self.pause_locked(&mut execution)?;
        let (ram, disk) = (self.shared.bus.platform.ram(), self.writable_disk()?);
        let write = || {
            let written = written_or_dense(ram, &files.page_map, growth, dense)?;
            files.memory.set_len(self.memory_size)?;
            (written.iter()).try_for_each(|pages| ram.write_to(pages, &files.memory))?;
            let grown = growth.grown()?;
            let changes = Changes {
                growth: LayerMap::of(grown.iter().map(bytes_of)),
                memory: LayerMap::of(written.iter().map(bytes_of)),
                disk: disk.top_map(),
            };
            write_enclosure(&changes, &files.changes).map(|()| (written, grown))
        };
        let (written, grown) = write().during(ACTION)?;
        let mut state = self.state(&execution)?;
        state.blank = growth.blank_without(written.iter().chain(&grown));
        state.write(&files.state)?;
        if !grown.is_empty()
            && let Err(error) = growth.hand_over(ram)
        {
            self.shared
                .stop(StopReason::HostFailure(format!("cannot {ACTION}: {error}")));
        }
        disk.freeze_top(files.next_top);
        // Or a guest that later takes this process over could change what its copies read.
        disk.reopen_uppermost(files.top);
        self.check_alive()
    }

    /// Replaces the writable disk's frozen layers.
    pub(crate) fn restack(&self, layers: Vec<FrozenLayer>) -> Result<()> {
        (self.writable_disk()?.restack(layers)).during("lay changes on a disk")
    }

    fn writable_disk(&self) -> Result<&Block> {
        let found = self.shared.bus.writable_disk();
        found.ok_or_else(|| Error::invalid("a disk", "is missing"))
    }
}

/// The private pages, and all the `dense` ones. A search takes time for each page that is mapped.
fn written_or_dense(
    ram: &Ram,
    map: &PageMap,
    growth: &Growth,
    dense: Vec<Pages>,
) -> io::Result<Vec<Pages>> {
    let mut skipped = growth.mapped();
    skipped.extend(dense.iter().cloned());
    let mut found = dense;
    for pages in skipped.gaps(&ram.all()) {
        found.extend(map.find_in(ram, &pages, Touch::Written)?);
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
