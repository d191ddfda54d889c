//! The machine's first files: our own binary as `/init`, its libraries, and the kernel's modules.
//!
//! It is packed in memory at every start, so the agent can never be of another version.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use super::sys;

pub const INIT: &str = "/init";
pub const MODULES: &str = "/modules";

pub struct Initramfs {
    pub file: File,
    /// For `LD_LIBRARY_PATH`, since the archive has no loader cache.
    pub library_path: OsString,
}

pub fn pack(modules: &Path) -> io::Result<Initramfs> {
    let mut archive = Archive {
        file: memfd_create("initramfs", MemfdFlags::CLOEXEC)?.into(),
        folders: BTreeSet::new(),
    };
    archive.add(Path::new(INIT), Path::new("/proc/self/exe"))?;
    let libraries = sys::loaded_libraries();
    for library in &libraries {
        archive.add(library, library)?;
    }
    for module in fs::read_dir(modules)? {
        let module = module?;
        archive.add(&Path::new(MODULES).join(module.file_name()), &module.path())?;
    }
    archive.header(Path::new("TRAILER!!!"), 0, 0)?;
    let folders: BTreeSet<_> = libraries.iter().filter_map(|path| path.parent()).collect();
    Ok(Initramfs {
        file: archive.file,
        library_path: std::env::join_paths(folders).map_err(io::Error::other)?,
    })
}

/// A cpio archive in the "newc" format.
struct Archive {
    file: File,
    folders: BTreeSet<PathBuf>,
}

impl Archive {
    fn add(&mut self, path: &Path, source: &Path) -> io::Result<()> {
        let above: Vec<_> = path.ancestors().skip(1).collect();
        for &folder in above.iter().rev().skip(1) {
            if self.folders.insert(folder.into()) {
                self.header(folder, libc::S_IFDIR | 0o755, 0)?;
            }
        }
        let source = File::open(source)?;
        let size = u32::try_from(source.metadata()?.len()).map_err(io::Error::other)?;
        self.header(path, libc::S_IFREG | 0o755, size)?;
        io::copy(&mut source.take(size.into()), &mut self.file)?;
        self.align()
    }

    fn header(&mut self, path: &Path, mode: u32, size: u32) -> io::Result<()> {
        let name = path.as_os_str().as_encoded_bytes();
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        let fields = [
            0,
            mode,
            0,
            0,
            1,
            0,
            size,
            0,
            0,
            0,
            0,
            name.len() as u32 + 1,
            0,
        ];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        self.file
            .write_all(&[b"070701", fields.as_bytes(), name, b"\0"].concat())?;
        self.align()
    }

    fn align(&mut self) -> io::Result<()> {
        let padding = self.file.stream_position()?.wrapping_neg() % 4;
        self.file.write_all(&[0; 3][..padding as usize])
    }
}
