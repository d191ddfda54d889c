//! Local copies of the files that a measurement reads.
//!
//! The emulated host has this machine's files over 9p, and its counted clock jumps while it waits.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;

use crate::error::{During, Result};

/// A temporary state folder, in which snapshots are taken anew.
pub(crate) struct StagingFolder(TempDir);

impl StagingFolder {
    pub(crate) fn new(parent: &Path) -> Result<Self> {
        temporary_folder(parent).map(Self)
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Copies the cache entry that holds `file`, which is `KIND-HASH/ID/NAME`.
    pub(crate) fn copy_cache_entry(&self, file: &Path) -> Result<()> {
        let copy = || {
            let entry = file.parent().ok_or(io::ErrorKind::NotFound)?;
            let cache = entry.ancestors().nth(2).ok_or(io::ErrorKind::NotFound)?;
            let name = entry.strip_prefix(cache).map_err(io::Error::other)?;
            let folder = self.path().join("cache").join(name);
            fs::create_dir_all(&folder)?;
            fs::read_dir(entry)?.try_for_each(|part| copy_into(&folder, &part?.path()).map(drop))
        };
        copy().during(format_args!("copy {file:?} to {:?}", self.path()))
    }

    pub(crate) fn copy_file(&self, file: &Path) -> Result<PathBuf> {
        TempDir::new_in(self.path())
            .and_then(|folder| copy_into(&folder.keep(), file))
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
            if name.starts_with("ld-") {
                loader.get_or_insert(copy);
            }
        }
        let binary = self.copy_file(binary)?;
        let mut command = Command::new(loader.as_ref().unwrap_or(&binary));
        if loader.is_some() {
            command.arg("--library-path").arg(self.path()).arg(binary);
        }
        command
            .current_dir(self.path())
            .env("SPACELET_HOME", self.path());
        Ok(command)
    }
}

pub(crate) fn temporary_folder(parent: &Path) -> Result<TempDir> {
    TempDir::with_prefix_in("spacelet-bench-", parent)
        .during(format_args!("make a folder in {parent:?}"))
}

fn copy_into(folder: &Path, file: &Path) -> io::Result<PathBuf> {
    let copy = folder.join(file.file_name().ok_or(io::ErrorKind::InvalidInput)?);
    fs::copy(file, &copy).map(|_| copy)
}

/// Drops these files from the host's page cache, except for pages that a process has mapped.
pub(crate) fn drop_from_page_cache(paths: &[PathBuf]) -> Result<()> {
    for path in paths {
        let action = format_args!("drop {path:?} from the page cache");
        let file = File::open(path).during(action)?;
        // Only clean pages are dropped.
        file.sync_data().during(action)?;
        fadvise(&file, 0, None, Advice::DontNeed).during(action)?;
    }
    Ok(())
}
