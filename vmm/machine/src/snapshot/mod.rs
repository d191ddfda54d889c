//! A snapshot: a folder of immutable files.

mod envelope;
mod format;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;
use spacelet_devices::FrozenLayer;
use spacelet_error::{During, Result, SnapshotProblem};
use spacelet_store::checksum;

pub use self::envelope::Envelope;
use self::format::STATE;
pub use self::format::{DiskState, State, VERSION};
use crate::config::check_shape;
use crate::hypervisor::Hypervisor;
use crate::memory::Ram;

/// The name of a snapshot's memory file.
pub const MEMORY: &str = "memory";
const MAX_STATE_BYTES: u64 = 512 << 20;
const MAX_CHECKSUMS_BYTES: u64 = 4096;
/// Of the memory, and then of each layer. A snapshot in the cache has the cache's instead.
const CHECKSUMS: Envelope = Envelope {
    file: "checksums",
    magic: *b"SPLTSUMS",
    version: 1,
};

/// The name of the file with the changes to the writable disk of this number.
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
    /// Without one, memory starts out as zeros.
    memory: Option<Arc<File>>,
    /// One for each disk.
    layers: Vec<Option<FrozenLayer>>,
}

impl Snapshot {
    /// Opens a folder that [`Vm::save`](crate::Vm::save) wrote, and checks that it is whole.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut sums = Vec::new();
        let read = open_part(folder, CHECKSUMS.file)?
            .take(MAX_CHECKSUMS_BYTES)
            .read_to_end(&mut sums);
        read.during("read a snapshot")?;
        let mut sums = CHECKSUMS.decode::<Vec<u32>>(&sums)?.into_iter();
        Self::load(|name| {
            let file = open_part(folder, name)?;
            if name == STATE {
                return Ok(file);
            }
            let is_whole = sums
                .next()
                .map_or(Ok(false), |sum| checksum::verify(&file, sum));
            match is_whole.during("read a snapshot")? {
                true => Ok(file),
                false => Err(damaged(name).into()),
            }
        })
    }

    /// Takes the files from `open`, in the order of [`SnapshotFiles`].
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
        let memory = Some(Arc::new(memory));
        Ok(Self {
            state,
            memory,
            layers,
        })
    }

    /// One whose changes to memory and disks the caller will lay on top.
    pub fn beneath_layers(state: State, memory: Option<File>) -> Self {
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
            None => Ram::blank(self.state.memory_size),
        }
    }

    /// Fails unless the guest can go on running on this host's CPU.
    pub fn check_cpu(&self, hypervisor: &Hypervisor) -> Result<()> {
        Ok(hypervisor
            .cpu()
            .can_stand_in_for_any_kernel(&self.state.cpu)?)
    }
}

/// Opens the file `name` of the snapshot in `folder`.
pub fn open_part(folder: &Path, name: &str) -> Result<File> {
    let path = folder.join(name);
    File::open(&path).during(format_args!("open {path:?}"))
}

fn damaged(name: &str) -> SnapshotProblem {
    SnapshotProblem::Damaged(name.into())
}

impl State {
    /// Reads and checks a state file.
    pub fn read(file: &File) -> Result<Self> {
        let length = file.metadata().during("read a snapshot")?.len();
        if length > MAX_STATE_BYTES {
            return Err(SnapshotProblem::Foreign.into());
        }
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, 0)
            .during("read a snapshot")?;
        let state: State = format::ENVELOPE.decode(&bytes)?;
        let cpus = u8::try_from(state.vcpus.len()).unwrap_or(0);
        check_shape(cpus, state.memory_size).map_err(|_| damaged(STATE))?;
        Ok(state)
    }

    /// Writes the state to an empty file.
    pub fn write(&self, file: &File) -> Result<()> {
        (format::ENVELOPE.encode(self))
            .and_then(|bytes| file.write_all_at(&bytes, 0))
            .during("save the machine's state")
    }
}

/// The files of a snapshot that is being written.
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

    /// The state, the memory, and then each layer.
    pub fn all(&self) -> impl Iterator<Item = &File> {
        [&self.state, &self.memory].into_iter().chain(&self.layers)
    }

    /// Syncs them, and stores the checksums of the large ones beside them.
    fn seal(&self, folder: &Path) -> io::Result<()> {
        self.all().try_for_each(File::sync_all)?;
        let large = [&self.memory].into_iter().chain(&self.layers);
        let sums =
            large.map(|file| checksum::compute(file).inspect(|&sum| checksum::stamp(file, sum)));
        let sums = sums.collect::<io::Result<Vec<_>>>()?;
        let mut file = File::create_new(folder.join(CHECKSUMS.file))?;
        file.write_all(&CHECKSUMS.encode(&sums)?)?;
        file.sync_all()
    }
}

/// Has `write` fill a snapshot's files under another name, and renames them to `folder` when
/// they are on disk. It never replaces anything, as a live clone may be using that.
pub(crate) fn publish(
    folder: &Path,
    writable_disks: usize,
    write: impl FnOnce(&SnapshotFiles) -> Result<()>,
) -> Result<()> {
    let action = format!("save a snapshot as {folder:?}");
    if fs::symlink_metadata(folder).is_ok() {
        return Err(Errno::EXIST).during(action);
    }
    let parent = folder.parent().filter(|parent| *parent != Path::new(""));
    let parent = parent.unwrap_or(Path::new("."));
    let staging = tempfile::TempDir::with_prefix_in(".snapshot-", parent).during(&action)?;
    let files = SnapshotFiles::create(staging.path(), writable_disks)?;
    write(&files)?;
    let sync_folder = |path: &Path| File::open(path)?.sync_all();
    files.seal(staging.path()).during(&action)?;
    sync_folder(staging.path()).during(&action)?;
    // A plain rename is enough: it fails unless the name is free or an empty folder.
    fs::rename(staging.path(), folder).during(&action)?;
    sync_folder(parent).during(&action)
}
