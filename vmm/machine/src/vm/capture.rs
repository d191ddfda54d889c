//! Takes what a guest has changed since its start as new layers, and finds what it has touched.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};
use spacelet_devices::{Block, FrozenLayer, LayerMap};
use spacelet_error::{During, Error, Result, StopReason, lock};

use super::Vm;
use crate::memory::page_map::{PageMap, Touch};
use crate::memory::{Growth, Ram, WorkingSet, reserve_dense};
use crate::pages::{Pages, bytes_of, union};

/// Which bytes each of a capture's new layers holds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Changes {
    /// Those of the [`Growth`] file, which lies beneath `memory`.
    pub growth: LayerMap,
    /// Those of [`CaptureFiles::memory`].
    pub memory: LayerMap,
    /// Those of the disk's top layer.
    pub disk: LayerMap,
}

/// The files that a capture reads and writes.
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

/// A capture that has all it needs but the pause.
pub struct Prepared {
    files: CaptureFiles,
    /// Where the memory file has huge pages, which are filled whole.
    dense: Vec<Pages>,
}

impl Vm {
    /// The guest runs on. What fails here fails again in the capture, or only makes it slower.
    pub fn prepare_capture(&self, files: CaptureFiles, growth: &Growth) -> Prepared {
        let ram = &self.shared.bus.ram;
        let written = (files.memory.set_len(self.memory_size))
            .and_then(|()| written_or_dense(ram, &files.page_map, growth, Vec::new()));
        let dense = reserve_dense(ram, &written.unwrap_or_default(), &files.memory);
        Prepared { files, dense }
    }

    /// Leaves the guest paused. The growth and the disk's top layer are frozen last, and so only on
    /// success. After any error but [`Error::Io`], the guest can't go on.
    pub fn capture(
        &self,
        Prepared { files, dense }: Prepared,
        growth: &mut Growth,
        store_changes: impl FnOnce(&Changes) -> io::Result<()>,
    ) -> Result<()> {
        const ACTION: &str = "capture the guest's memory";
        let mut execution = lock(&self.execution);
        self.pause_locked(&mut execution)?;
        let (ram, disk) = (&self.shared.bus.ram, self.writable_disk()?);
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
            store_changes(&changes).map(|()| (written, grown))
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
    pub fn restack(&self, layers: Vec<FrozenLayer>) -> Result<()> {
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

impl Vm {
    /// What has been touched since the restore.
    pub fn working_set(&self, map: &PageMap) -> io::Result<WorkingSet> {
        let ram = &self.shared.bus.ram;
        let mut written = map.find(ram, Touch::Written)?;
        let mut touched = union([map.find(ram, Touch::Read)?, written.clone()].concat());
        written.truncate(WorkingSet::MOST_RUNS);
        touched.truncate(WorkingSet::MOST_RUNS);
        Ok(WorkingSet {
            written,
            touched,
            ..WorkingSet::default()
        })
    }
}
