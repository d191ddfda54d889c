//! Captures what a guest has changed since its start as new layers, and finds what it has touched.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};
use spacelet_devices::{Block, FrozenLayer, LayerMap};
use spacelet_error::{During, Error, Result, StopReason, lock};

use super::Vm;
use crate::memory::{
    Access, PageMap, Ram, RestoredMemory, WorkingSet, ZeroFillFile, reserve_huge_pages,
};
use crate::pages::{Pages, bytes_of, union};

/// Which bytes each of a capture's new layers holds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Changes {
    /// The bytes of the file for zero-filled memory, which lies beneath `memory`.
    pub zero_fill: LayerMap,
    /// The bytes of [`CaptureFiles::memory`].
    pub memory: LayerMap,
    /// The bytes of the disk's top layer.
    pub disk: LayerMap,
}

/// The files that a capture reads and writes.
#[derive(Debug)]
pub struct CaptureFiles {
    /// This process's `pagemap`.
    pub page_map: PageMap,
    /// The disk's top layer, for reading only.
    pub top: File,
    /// An empty file for the machine's state.
    pub state: File,
    /// An empty file for the written pages.
    pub memory: File,
    /// An empty file that becomes the disk's top layer.
    pub next_top: File,
}

/// A capture of which only the part that needs a pause is left.
#[derive(Debug)]
pub struct PreparedCapture {
    files: CaptureFiles,
    /// Where the memory file has huge pages, which are filled whole.
    huge_pages: Vec<Pages>,
}

impl Vm {
    /// Allocates huge pages for a capture while the guest runs. Errors are ignored: they recur in
    /// the capture, or only make it slower.
    pub fn prepare_capture(
        &self,
        files: CaptureFiles,
        RestoredMemory { zero_fill, .. }: &RestoredMemory,
    ) -> PreparedCapture {
        let ram = &self.shared.bus.ram;
        let written = files
            .memory
            .set_len(ram.size())
            .and_then(|()| pages_to_copy(ram, &files.page_map, zero_fill, Vec::new()));
        let huge_pages = reserve_huge_pages(ram, &written.unwrap_or_default(), &files.memory);
        PreparedCapture { files, huge_pages }
    }

    /// Writes the capture, and leaves the guest paused. The file for zero-filled memory and the disk's top layer are
    /// frozen last, and so only on success.
    ///
    /// After any error but [`Error::Io`], the guest can't go on.
    pub fn capture(
        &self,
        PreparedCapture { files, huge_pages }: PreparedCapture,
        RestoredMemory { zero_fill, .. }: &mut RestoredMemory,
        store_changes: impl FnOnce(&Changes) -> io::Result<()>,
    ) -> Result<()> {
        const ACTION: &str = "capture the guest's memory";
        let mut execution = lock(&self.execution);
        self.pause_locked(&mut execution)?;
        let ram = &self.shared.bus.ram;
        let disk = self.writable_disk()?;
        let write = || {
            let written = pages_to_copy(ram, &files.page_map, zero_fill, huge_pages)?;
            files.memory.set_len(ram.size())?;
            written
                .iter()
                .try_for_each(|pages| ram.write_to(pages, &files.memory))?;
            let filled = zero_fill.written_pages()?;
            let changes = Changes {
                zero_fill: LayerMap::from_ranges(filled.iter().map(bytes_of)),
                memory: LayerMap::from_ranges(written.iter().map(bytes_of)),
                disk: disk.top_layer_map(),
            };
            store_changes(&changes).map(|()| (written, filled))
        };
        let (written, filled) = write().during(ACTION)?;
        let mut state = self.state(&execution)?;
        state.zero_runs = zero_fill.zero_runs_without(written.iter().chain(&filled));
        state.write(&files.state)?;
        if !filled.is_empty()
            && let Err(error) = zero_fill.freeze(ram)
        {
            self.shared
                .stop(StopReason::HostFailure(format!("cannot {ACTION}: {error}")));
        }
        disk.freeze_top_layer(files.next_top);
        // Otherwise a guest that later takes this process over could change what its copies read.
        disk.reopen_last_frozen_layer(files.top);
        self.check_alive()
    }

    /// Replaces the writable disk's frozen layers.
    pub fn replace_disk_layers(&self, layers: Vec<FrozenLayer>) -> Result<()> {
        self.writable_disk()?
            .set_frozen_layers(layers)
            .during("lay changes on a disk")
    }

    fn writable_disk(&self) -> Result<&Block> {
        self.shared
            .bus
            .writable_disk()
            .ok_or_else(|| Error::invalid("a disk", "is missing"))
    }
}

/// The private pages, and all of `huge_pages`. A search takes time for each page that is mapped, so
/// it skips those whose answer is known.
fn pages_to_copy(
    ram: &Ram,
    map: &PageMap,
    zero_fill: &ZeroFillFile,
    huge_pages: Vec<Pages>,
) -> io::Result<Vec<Pages>> {
    let mut skipped = zero_fill.mapped();
    skipped.extend(huge_pages.iter().cloned());
    let mut found = huge_pages;
    for pages in skipped.gaps(&ram.all_pages()) {
        found.extend(map.find_in(ram, &pages, Access::Written)?);
    }
    Ok(union(found))
}

impl Vm {
    /// The pages that have been touched since the restore.
    pub fn working_set(&self, map: &PageMap) -> io::Result<WorkingSet> {
        let ram = &self.shared.bus.ram;
        let mut written = map.find(ram, Access::Written)?;
        let mut touched = union([map.find(ram, Access::Read)?, written.clone()].concat());
        written.truncate(WorkingSet::MAX_RUNS);
        touched.truncate(WorkingSet::MAX_RUNS);
        Ok(WorkingSet {
            written,
            touched,
            ..WorkingSet::default()
        })
    }
}
