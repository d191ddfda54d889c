//! Has a worker hand over what its guest has changed, in files that other workers can share.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use spacelet_devices::LayerMap;
use spacelet_error::{During, Result, StopReason, lock};
use spacelet_machine::pages::PAGE;
use spacelet_machine::vm::capture::Changes;

use super::worker::{SAVE_PATIENCE, START_PATIENCE};
use super::{Worker, Zygote};
use crate::link::{read_enclosure, write_enclosure};
use crate::messages::{Command, Event, Plan};

const ACTION: &str = "capture the sandbox";

/// Where a nameless file lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    /// It is quick, and can be sealed against its writer.
    Memory,
    /// The host can evict it from memory.
    Disk,
}

impl Medium {
    /// Creates an empty file with no name.
    pub fn create(self, zygote: &Zygote) -> Result<File> {
        match self {
            Self::Memory => sealable().during("make a file in memory"),
            Self::Disk => zygote.scratch_file(),
        }
    }
}

/// The files for a capture, made ahead so that the guest's pause doesn't include that.
pub struct Blanks {
    state: File,
    memory: File,
    medium: Medium,
    growth: File,
    changes: File,
    next_top: File,
    /// The present top layer, for reading only.
    top: File,
}

/// What a worker wrote, not yet checked.
pub struct Written(Blanks);

/// A machine's state, and a file with its extents for each new layer.
pub struct Captured {
    /// The machine's state.
    pub state: File,
    /// What the guest wrote to memory that was blank.
    pub growth: (File, Vec<Range<u64>>),
    /// The other pages that it wrote.
    pub memory: (File, Vec<Range<u64>>),
    /// The disk's frozen top layer.
    pub disk: (File, Vec<Range<u64>>),
}

impl Worker {
    /// `medium` is for the changes to memory.
    pub fn prepare_capture(&self, medium: Medium) -> Result<Blanks> {
        self.make_room_for_a_copy()?;
        let page_map = self.page_map()?;
        let blanks = Blanks {
            state: Medium::Memory.create(&self.zygote)?,
            memory: medium.create(&self.zygote)?,
            medium,
            growth: self.growth.try_clone().during(ACTION)?,
            changes: Medium::Memory.create(&self.zygote)?,
            next_top: self.zygote.scratch_file()?,
            top: read_only(&lock(&self.top_layer)).during(ACTION)?,
        };
        let files = [
            &page_map,
            &blanks.top,
            &blanks.state,
            &blanks.memory,
            &blanks.changes,
            &blanks.next_top,
        ];
        self.ask(
            &Command::PrepareCapture,
            &files.map(File::as_fd),
            SAVE_PATIENCE,
        )?;
        Ok(blanks)
    }

    /// Whether it succeeds or not, the guest is paused until [`proceed`](Self::proceed).
    pub fn capture(&self, mut blanks: Blanks) -> Result<Written> {
        match self.ask(&Command::Capture, &[], SAVE_PATIENCE)? {
            Event::Failed(errno) => Err(io::Error::from_raw_os_error(errno)).during(ACTION),
            _ => {
                std::mem::swap(&mut *lock(&self.top_layer), &mut blanks.next_top);
                Ok(Written(blanks))
            }
        }
    }

    /// The top layer of the disk of a guest that has ended, with its extents.
    pub fn final_layer(&self, disk_size: u64) -> io::Result<(File, Vec<Range<u64>>)> {
        self.kill_and_wait();
        let map: LayerMap = read_enclosure(&self.final_map)
            .map_err(|_| io::Error::other("its worker process died together with the guest"))?;
        let top = read_only(&lock(&self.top_layer))?;
        let extents = disk_extents(&map, &top, disk_size)?;
        Ok((top, extents))
    }

    /// Lets the guest run again after a capture.
    pub fn proceed(&self) -> Result<()> {
        (self.tell(&Command::Continue, &[])).map_err(|_| self.end(StopReason::Unresponsive))
    }

    /// Gives the running guest's disk the frozen layers of the [`Plan`] in `files`.
    pub fn restack(&self, files: &[BorrowedFd<'_>]) -> Result<()> {
        self.ask(&Command::Restack, files, START_PATIENCE).map(drop)
    }
}

impl Written {
    /// Seals the files, and checks the worker's extents against the machine's sizes.
    pub fn check(self, memory_size: u64, disk_size: u64) -> io::Result<Captured> {
        let Self(files) = self;
        seal(&files.state)?;
        if files.medium == Medium::Memory {
            seal(&files.memory)?;
        }
        let changes: Changes = read_enclosure(&files.changes)?;
        let memory = (changes.memory).ranges(memory_size.min(files.memory.metadata()?.len()))?;
        let disk = disk_extents(&changes.disk, &files.top, disk_size)?;
        if changes.growth != LayerMap::default() {
            seal(&files.growth)?;
        }
        let growth = (changes.growth).ranges(memory_size.min(files.growth.metadata()?.len()))?;
        if (memory.iter().chain(&growth))
            .any(|bytes| !(bytes.start | bytes.end).is_multiple_of(PAGE as u64))
        {
            return Err(io::Error::other("it holds part of a page"));
        }
        Ok(Captured {
            state: files.state,
            growth: (files.growth, growth),
            memory: (files.memory, memory),
            disk: (files.top, disk),
        })
    }
}

/// What a worker says that `layer` holds.
fn disk_extents(map: &LayerMap, layer: &File, disk_size: u64) -> io::Result<Vec<Range<u64>>> {
    let extents = map.ranges(disk_size.min(layer.metadata()?.len()))?;
    // Whole blocks are written, which bounds the number of extents that are kept.
    if (extents.iter()).any(|bytes| !bytes.start.is_multiple_of(PAGE as u64)) {
        return Err(io::Error::other("it holds part of a disk's block"));
    }
    Ok(extents)
}

/// A file that holds `plan`, and that no worker can change for the others.
pub fn plan_file(plan: &Plan) -> Result<File> {
    let create = || {
        let file = sealable()?;
        write_enclosure(plan, &file)?;
        seal(&file).map(|()| file)
    };
    create().during("list a sandbox's layers")
}

/// Opens a nameless file again, for workers that may only read it.
pub fn read_only(file: &File) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

fn sealable() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    Ok(memfd_create("spacelet-layer", flags)?.into())
}

fn seal(file: &File) -> io::Result<()> {
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK;
    Ok(fcntl_add_seals(file, seals)?)
}
