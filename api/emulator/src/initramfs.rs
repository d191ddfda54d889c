//! The machine's initramfs: the calling binary as `/init`, its libraries, and the kernel's modules.
//!
//! It is packed in memory at every start, so the agent can never be of another version.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::sys;

pub const INIT: &str = "/init";
pub const MODULES: &str = "/modules";
const COPY_BUFFER_BYTES: usize = 1 << 20;

pub struct Initramfs {
    pub file: File,
    /// For `LD_LIBRARY_PATH`, since the archive has no loader cache.
    pub library_path: OsString,
}

pub fn pack(modules: &Path) -> io::Result<Initramfs> {
    let libraries = sys::loaded_libraries();
    // Each file's path in the archive, and its path here.
    let mut files = vec![(PathBuf::from(INIT), PathBuf::from("/proc/self/exe"))];
    files.extend(libraries.iter().map(|path| (path.clone(), path.clone())));
    for module in fs::read_dir(modules)? {
        let module = module?;
        files.push((Path::new(MODULES).join(module.file_name()), module.path()));
    }

    let archive = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
    // The set's order puts each folder before those within it.
    let folders = BTreeSet::from_iter(files.iter().flat_map(|(path, _)| path.ancestors().skip(1)));
    for folder in folders.into_iter().filter(|folder| *folder != "/") {
        header(folder, libc::S_IFDIR)?.write(&archive, 0).finish()?;
    }
    for (path, source) in &files {
        let source = File::open(source)?;
        let size = u32::try_from(source.metadata()?.len()).map_err(io::Error::other)?;
        let mut content = BufReader::with_capacity(COPY_BUFFER_BYTES, source.take(size.into()));
        let mut entry = header(path, libc::S_IFREG)?.write(&archive, size);
        io::copy(&mut content, &mut entry)?;
        entry.finish()?;
    }
    let library_folders = BTreeSet::from_iter(libraries.iter().filter_map(|path| path.parent()));
    Ok(Initramfs {
        file: cpio::newc::trailer(archive)?,
        library_path: std::env::join_paths(library_folders).map_err(io::Error::other)?,
    })
}

fn header(path: &Path, file_type: u32) -> io::Result<NewcBuilder> {
    let name = path
        .to_str()
        .ok_or_else(|| io::Error::other(format!("the path {path:?} is not UTF-8")))?;
    Ok(NewcBuilder::new(name).mode(file_type | 0o755))
}
