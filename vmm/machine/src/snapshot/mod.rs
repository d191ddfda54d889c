//! A snapshot: a folder of immutable files.

mod state;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;
use spacelet_devices::FrozenLayer;
use spacelet_error::{During, Result, SnapshotProblem};
use spacelet_store::{Envelope, StagedFolder, checksum};

use self::state::STATE;
pub use self::state::{DiskState, State, VERSION};
use crate::hypervisor::Hypervisor;
use crate::memory::Ram;

/// The name of a snapshot's memory file.
pub const MEMORY: &str = "memory";
const MAX_CHECKSUMS_BYTES: u64 = 4096;
/// The checksums of the memory, and then of each layer. A cached snapshot has the cache's instead.
const CHECKSUMS: Envelope = Envelope {
    file: "checksums",
    magic: *b"SPLTSUMS",
    version: 1,
};

/// The name of the file with the changes to the writable disk at `index`.
pub fn layer_name(index: usize) -> String {
    format!("layer-{index}")
}

/// A saved machine, from which any number of [`Vm`](crate::Vm)s can be restored.
///
/// They map its memory file, so its files must not be changed while any of them runs.
/// Removing the files is safe.
#[derive(Debug)]
pub struct Snapshot {
    state: State,
    /// Without this file, memory starts out as zeros.
    memory: Option<Arc<File>>,
    /// One for each disk.
    layers: Vec<Option<FrozenLayer>>,
}

impl Snapshot {
    /// Opens a folder that [`Vm::save`](crate::Vm::save) wrote, and verifies its checksums.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut bytes = Vec::new();
        open_file(folder, CHECKSUMS.file)?
            .take(MAX_CHECKSUMS_BYTES)
            .read_to_end(&mut bytes)
            .during("read a snapshot")?;
        let mut sums = CHECKSUMS.decode::<Vec<u32>>(&bytes)?.into_iter();
        Self::load(|name| {
            let file = open_file(folder, name)?;
            // The state file holds its own checksum.
            if name != STATE {
                let sum = sums.next().ok_or_else(|| damaged(name))?;
                if !checksum::verify(&file, sum).during("read a snapshot")? {
                    return Err(damaged(name).into());
                }
            }
            Ok(file)
        })
    }

    /// Gets each file from `open` by its name: the state, the memory, and then each layer. This
    /// does not verify the checksums of the memory and the layers.
    pub fn load(mut open: impl FnMut(&str) -> Result<File>) -> Result<Self> {
        let state = State::read(&open(STATE)?)?;
        let memory = open(MEMORY)?;
        if memory.metadata().during("read a snapshot")?.len() != state.memory_size {
            return Err(damaged(MEMORY).into());
        }
        let mut layers = Vec::new();
        for disk in &state.disks {
            let name = layer_name(layers.iter().flatten().count());
            layers.push(match disk.layer.clone() {
                Some(map) => {
                    Some(FrozenLayer::new(open(&name)?.into(), map).map_err(|_| damaged(&name))?)
                }
                None => None,
            });
        }
        Ok(Self {
            state,
            memory: Some(Arc::new(memory)),
            layers,
        })
    }

    /// A snapshot with only its base `memory`. The caller applies the layers of memory and of disks.
    pub fn from_state(state: State, memory: Option<File>) -> Self {
        Self {
            state,
            memory: memory.map(Arc::new),
            layers: Vec::new(),
        }
    }

    /// All of the machine but its memory and the data of its disks.
    pub fn state(&self) -> &State {
        &self.state
    }

    pub(crate) fn layer(&self, disk: usize) -> Option<FrozenLayer> {
        self.layers.get(disk)?.clone()
    }

    /// Maps the snapshot's memory privately.
    pub fn map(&self) -> Result<Ram> {
        match &self.memory {
            Some(file) => Ram::private_copy(file, self.state.memory_size),
            None => Ram::zeroed(self.state.memory_size),
        }
    }

    /// Fails unless the guest can go on running on this host's CPU.
    pub fn check_cpu(&self, hypervisor: &Hypervisor) -> Result<()> {
        Ok(hypervisor
            .cpu()
            .check_compatible_for_any_kernel(&self.state.cpu)?)
    }
}

/// Opens the file `name` of the snapshot in `folder`.
pub fn open_file(folder: &Path, name: &str) -> Result<File> {
    let path = folder.join(name);
    File::open(&path).during(format_args!("open {path:?}"))
}

fn damaged(name: &str) -> SnapshotProblem {
    SnapshotProblem::Damaged(name.into())
}

/// The files of a snapshot that is being written.
#[derive(Debug)]
pub struct SnapshotFiles {
    /// For the machine's [`State`].
    pub state: File,
    /// For the guest's memory.
    pub memory: File,
    /// One for each writable disk.
    pub layers: Vec<File>,
}

impl SnapshotFiles {
    /// Creates the empty files in `folder`.
    pub fn create(folder: &Path, writable_disks: usize) -> Result<Self> {
        let create = |name: &str| {
            let path = folder.join(name);
            File::create_new(&path).during(format_args!("create {path:?}"))
        };
        Ok(Self {
            state: create(STATE)?,
            memory: create(MEMORY)?,
            layers: (0..writable_disks)
                .map(|index| create(&layer_name(index)))
                .collect::<Result<_>>()?,
        })
    }

    /// As [`create`](Self::create), in place of an earlier snapshot's files. Those are unlinked, so
    /// a guest that maps them is not disturbed.
    pub fn replace(folder: &Path, writable_disks: usize) -> Result<Self> {
        let layers = (0..writable_disks).map(layer_name);
        for name in [STATE, MEMORY].map(String::from).into_iter().chain(layers) {
            let path = folder.join(name);
            fs::remove_file(&path).during(format_args!("remove {path:?}"))?;
        }
        Self::create(folder, writable_disks)
    }

    /// Syncs the files, and stores the checksums of the large ones in `folder`.
    fn seal(&self, folder: &Path) -> io::Result<()> {
        self.state.sync_all()?;
        let large = [&self.memory].into_iter().chain(&self.layers);
        let sums = large.map(checksum::seal).collect::<io::Result<Vec<_>>>()?;
        let mut file = File::create_new(folder.join(CHECKSUMS.file))?;
        file.write_all(&CHECKSUMS.encode(&sums)?)?;
        file.sync_all()
    }
}

/// Has `write` fill a snapshot's files under another name, and renames them to `folder` when
/// they are on disk. It never replaces anything, since a running copy may be using that.
pub(crate) fn publish(
    folder: &Path,
    writable_disks: usize,
    write: impl FnOnce(&SnapshotFiles) -> Result<()>,
) -> Result<()> {
    let action = format!("save a snapshot as {folder:?}");
    if fs::symlink_metadata(folder).is_ok() {
        return Err(Errno::EXIST).during(action);
    }
    let staged = StagedFolder::beside(folder, ".snapshot-").during(&action)?;
    let files = SnapshotFiles::create(staged.path(), writable_disks)?;
    write(&files)?;
    files.seal(staged.path()).during(&action)?;
    staged.publish(folder).during(&action)
}
