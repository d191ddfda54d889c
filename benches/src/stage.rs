//! Copies of all that a measurement reads, for a host whose own files are far away.
//!
//! The emulated host has this machine's files over 9p, and its counted clock jumps while it waits.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Advice, SeekFrom, fadvise, seek};
use rustix::io::Errno;
use tempfile::TempDir;

use crate::error::{During, Result};

/// A state folder of its own, in which snapshots are taken anew.
pub(crate) struct Stage(TempDir);

impl Stage {
    pub(crate) fn new(parent: &Path) -> Result<Self> {
        let folder = TempDir::with_prefix_in("spacelet-bench-", parent);
        (folder.map(Self)).during(format_args!("make a folder in {parent:?}"))
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Copies the cache entry that holds `file`, which is `KIND-HASH/ID/NAME`.
    pub(crate) fn adopt_entry(&self, file: &Path) -> Result<()> {
        let copy = || {
            let mut above = file.ancestors().skip(1);
            let (entry, cache) = (above.next(), above.nth(1));
            let (entry, cache) = entry.zip(cache).ok_or(io::ErrorKind::NotFound)?;
            let name = entry.strip_prefix(cache).map_err(io::Error::other)?;
            let folder = self.path().join("cache").join(name);
            fs::create_dir_all(&folder)?;
            fs::read_dir(entry)?.try_for_each(|part| copy_into(&folder, &part?.path()).map(drop))
        };
        copy().during(format_args!("copy {file:?} to {:?}", self.path()))
    }

    pub(crate) fn adopt(&self, file: &Path) -> Result<PathBuf> {
        let folder = TempDir::new_in(self.path()).map(TempDir::keep);
        (folder.and_then(|folder| copy_into(&folder, file)))
            .during(format_args!("copy {file:?} to {:?}", self.path()))
    }

    /// A command that runs a copy of this very program, on copies of its libraries.
    pub(crate) fn own_command(&self, binary: &Path) -> Result<Command> {
        let maps = fs::read_to_string("/proc/self/maps").during("list our libraries")?;
        let mut libraries = Vec::from_iter(maps.lines().filter_map(|line| {
            let path = Path::new(&line[line.find('/')?..]);
            let name = path.file_name()?.to_str()?;
            name.contains(".so").then_some((path, name))
        }));
        libraries.dedup();
        let mut loader = None;
        for (path, name) in libraries {
            let copy = copy_into(self.path(), path).during(format_args!("copy {path:?}"))?;
            loader = loader.or(name.starts_with("ld-").then_some(copy));
        }
        let binary = self.adopt(binary)?;
        let mut command = Command::new(loader.as_ref().unwrap_or(&binary));
        if loader.is_some() {
            command.arg("--library-path").arg(self.path()).arg(binary);
        }
        (command.current_dir(self.path())).env("SPACELET_HOME", self.path());
        Ok(command)
    }
}

fn copy_into(folder: &Path, file: &Path) -> io::Result<PathBuf> {
    let copy = folder.join(file.file_name().ok_or(io::ErrorKind::InvalidInput)?);
    fs::copy(file, &copy).map(|_| copy)
}

pub(crate) fn copy_sparse(from: &Path, mut to: &File) -> io::Result<()> {
    let from = File::open(from)?;
    let mut end = 0;
    loop {
        let start = match seek(&from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return to.set_len(from.metadata()?.len()),
            start => start?,
        };
        end = seek(&from, SeekFrom::Hole(start))?;
        seek(&from, SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut (&from).take(end - start), &mut to)?;
    }
}

/// Has the host drop these files from its page cache, but for pages that a process has mapped.
pub(crate) fn evict(paths: &[PathBuf]) -> Result<()> {
    paths.iter().try_for_each(|path| {
        let attempt = || {
            let file = File::open(path)?;
            // Only clean pages go.
            file.sync_data()?;
            io::Result::Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
        };
        attempt().during(format_args!("drop {path:?} from the page cache"))
    })
}
