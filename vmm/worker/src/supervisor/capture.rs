//! Has a worker write what its guest has changed, to files that other workers can share.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use spacelet_devices::LayerMap;
use spacelet_error::{During, Result, StopReason, lock};
use spacelet_machine::memory::{seal, sealable_file};
use spacelet_machine::pages::PAGE;
use spacelet_machine::vm::capture::Changes;
use tracing::{debug, debug_span};

use super::worker::{SAVE_TIMEOUT, START_TIMEOUT, Worker};
use super::zygote::Zygote;
use crate::ipc::{read_value, write_value};
use crate::messages::{Command, Event, LayerFiles, LayerIndex};

const CAPTURE_ACTION: &str = "capture the sandbox";
const MEMFD_NAME: &str = "spacelet-layer";

/// Where an unnamed file is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileBacking {
    /// A memfd, which is fast and can be sealed against its writer.
    Memory,
    /// A file on disk, which the host can evict from memory.
    Disk,
}

impl FileBacking {
    /// Creates an empty file with no name.
    pub fn create(self, zygote: &Zygote) -> Result<File> {
        match self {
            Self::Memory => sealable_file(MEMFD_NAME).during("make a file in memory"),
            Self::Disk => zygote.scratch_file(),
        }
    }
}

/// The files for a capture. They are created first, to keep the guest's pause short.
#[derive(Debug)]
pub struct PreparedCapture {
    state: File,
    memory: File,
    memory_backing: FileBacking,
    zero_fill: File,
    changes: File,
    next_top: File,
    /// The disk's current top layer, opened read-only.
    top: File,
}

/// The files that a worker wrote for a capture, before they are checked.
#[derive(Debug)]
pub struct UncheckedCapture(PreparedCapture);

/// A machine's state, and each new layer's file with its extents.
#[derive(Debug)]
pub struct Captured {
    /// The machine's state.
    pub state: File,
    /// What the guest wrote to memory that started out as zeros.
    pub zero_fill: (File, Vec<Range<u64>>),
    /// The other pages that the guest wrote.
    pub memory: (File, Vec<Range<u64>>),
    /// The disk's frozen top layer.
    pub disk: (File, Vec<Range<u64>>),
}

impl Worker {
    /// Does the part of a capture that needs no pause.
    pub fn prepare_capture(&self, memory_backing: FileBacking) -> Result<PreparedCapture> {
        debug!(?memory_backing, "preparing a capture");
        self.raise_memory_limit()?;
        let page_map = self.page_map()?;
        let files = PreparedCapture {
            state: FileBacking::Memory.create(&self.zygote)?,
            memory: memory_backing.create(&self.zygote)?,
            memory_backing,
            zero_fill: self.zero_fill.try_clone().during(CAPTURE_ACTION)?,
            changes: FileBacking::Memory.create(&self.zygote)?,
            next_top: self.zygote.scratch_file()?,
            top: read_only(&lock(&self.top_layer)).during(CAPTURE_ACTION)?,
        };
        let command = Command::PrepareCapture {
            page_map: page_map.as_fd(),
            top: files.top.as_fd(),
            state: files.state.as_fd(),
            memory: files.memory.as_fd(),
            next_top: files.next_top.as_fd(),
            changes: files.changes.as_fd(),
        };
        self.call(&command, SAVE_TIMEOUT)?;
        Ok(files)
    }

    /// Captures the guest. Even after a failure, it stays paused until [`resume`](Self::resume).
    pub fn capture(&self, mut files: PreparedCapture) -> Result<UncheckedCapture> {
        let _span = debug_span!("capture").entered();
        if let Event::Failed { errno } = self.call(&Command::Capture, SAVE_TIMEOUT)? {
            return Err(io::Error::from_raw_os_error(errno)).during(CAPTURE_ACTION);
        }
        debug!("captured a worker's guest");
        std::mem::swap(&mut *lock(&self.top_layer), &mut files.next_top);
        Ok(UncheckedCapture(files))
    }

    /// The top layer of the disk of a guest that has ended, with its extents.
    pub fn final_layer(&self, disk_size: u64) -> io::Result<(File, Vec<Range<u64>>)> {
        self.kill_and_wait();
        let map: LayerMap = read_value(&self.final_map)
            .map_err(|_| io::Error::other("its worker process died together with the guest"))?;
        check_disk_layer(read_only(&lock(&self.top_layer))?, &map, disk_size)
    }

    /// Lets the guest run again after a capture.
    pub fn resume(&self) -> Result<()> {
        self.send(&Command::Resume)
            .map_err(|_| self.end(StopReason::Unresponsive))
    }

    /// Replaces the frozen layers of the running guest's disk with `layers`, of equal contents.
    pub fn replace_disk_layers(&self, layers: LayerFiles<BorrowedFd<'_>>) -> Result<()> {
        self.call(&Command::ReplaceDiskLayers { layers }, START_TIMEOUT)
            .map(drop)
    }
}

impl UncheckedCapture {
    /// Seals the files, and checks the worker's extents against the machine's sizes.
    pub fn check(self, memory_size: u64, disk_size: u64) -> io::Result<Captured> {
        let Self(files) = self;
        seal(&files.state)?;
        if files.memory_backing == FileBacking::Memory {
            seal(&files.memory)?;
        }
        let changes: Changes = read_value(&files.changes)?;
        // The worker goes on using this file if the guest has written nothing to it.
        if changes.zero_fill != LayerMap::default() {
            seal(&files.zero_fill)?;
        }
        Ok(Captured {
            state: files.state,
            zero_fill: check_memory_layer(files.zero_fill, &changes.zero_fill, memory_size)?,
            memory: check_memory_layer(files.memory, &changes.memory, memory_size)?,
            disk: check_disk_layer(files.top, &changes.disk, disk_size)?,
        })
    }
}

fn check_memory_layer(
    file: File,
    map: &LayerMap,
    size: u64,
) -> io::Result<(File, Vec<Range<u64>>)> {
    let extents = map.ranges(size.min(file.metadata()?.len()))?;
    if !extents
        .iter()
        .all(|bytes| is_aligned(bytes.start) && is_aligned(bytes.end))
    {
        return Err(io::Error::other("it holds part of a page"));
    }
    Ok((file, extents))
}

fn check_disk_layer(file: File, map: &LayerMap, size: u64) -> io::Result<(File, Vec<Range<u64>>)> {
    let extents = map.ranges(size.min(file.metadata()?.len()))?;
    // A worker writes whole blocks. Requiring that bounds the number of extents.
    if !extents.iter().all(|bytes| is_aligned(bytes.start)) {
        return Err(io::Error::other("it holds part of a disk's block"));
    }
    Ok((file, extents))
}

fn is_aligned(offset: u64) -> bool {
    offset.is_multiple_of(PAGE as u64)
}

/// Writes `index` to a file for [`LayerFiles::index`]. The file is sealed, since workers share it.
pub fn layer_index_file(index: &LayerIndex) -> Result<File> {
    let create = || {
        let file = sealable_file(MEMFD_NAME)?;
        write_value(index, &file)?;
        seal(&file).map(|()| file)
    };
    create().during("list a sandbox's layers")
}

/// Opens an unnamed file again, for workers that may only read it.
pub fn read_only(file: &File) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
