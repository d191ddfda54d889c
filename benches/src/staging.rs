//! Local copies of the files that a measurement reads.
//!
//! The emulated host has this machine's files over 9p, and its counted clock jumps while it waits.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;

use crate::error::{During, Result};

/// A program, and the arguments that come before its own.
#[derive(Clone)]
pub(crate) struct Executable {
    program: PathBuf,
    arguments: Vec<OsString>,
}

impl Executable {
    pub(crate) fn new(program: PathBuf) -> Self {
        Self {
            program,
            arguments: Vec::new(),
        }
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        command
    }
}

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

    /// Copies `binary`, which must take `--version`, and any libraries that it is linked with.
    pub(crate) fn copy_executable(&self, binary: &Path) -> Result<Executable> {
        // The dynamic loader then lists the libraries, and runs nothing.
        let listing = Command::new(binary)
            .arg("--version")
            .env("LD_TRACE_LOADED_OBJECTS", "1")
            .stdin(Stdio::null())
            .output()
            .during(format_args!("list the libraries of {binary:?}"))?;
        let copy = self.copy_file(binary)?;
        let folder = copy.with_file_name("");
        let mut loader = None;
        for line in String::from_utf8_lossy(&listing.stdout).lines() {
            let Some(library) = library_path(line) else {
                continue;
            };
            let copied = copy_into(&folder, library).during(format_args!("copy {library:?}"))?;
            if library.to_string_lossy().contains("/ld-") {
                loader = Some(copied);
            }
        }
        Ok(match loader {
            Some(program) => Executable {
                program,
                arguments: vec!["--library-path".into(), folder.into(), copy.into()],
            },
            None => Executable::new(copy),
        })
    }
}

/// The path in a line such as `libc.so.6 => /lib/libc.so.6 (0x7f00)`.
fn library_path(line: &str) -> Option<&Path> {
    let (start, _address) = line.rsplit_once(" (0x")?;
    Some(Path::new(&start[start.find('/')?..]))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copied_program_maps_only_copied_libraries() {
        let staging = StagingFolder::new(&std::env::temp_dir()).unwrap();
        let cat = staging.copy_executable(Path::new("/bin/cat")).unwrap();
        let output = cat.command().arg("/proc/self/maps").output().unwrap();
        let maps = String::from_utf8(output.stdout).unwrap();
        let libraries = Vec::from_iter(maps.lines().filter(|line| line.contains(".so")));
        let folder = staging.path().to_str().unwrap();
        assert!(!libraries.is_empty(), "{maps}");
        assert!(libraries.iter().all(|line| line.contains(folder)), "{maps}");
    }
}
