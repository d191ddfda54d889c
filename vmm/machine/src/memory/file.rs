//! Unnamed files in memory (memfds).

use std::fs::File;
use std::io::{self, Write};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use spacelet_error::{During, Result};

/// Creates a memfd that holds `bytes`.
pub fn memory_file(bytes: &[u8]) -> Result<File> {
    let create = || -> io::Result<File> {
        let mut file = File::from(memfd_create("spacelet", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        Ok(file)
    };
    create().during("make a file in memory")
}

/// Creates an empty memfd that can be [sealed](seal). `name` shows only in `/proc`.
pub fn sealable_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// Forbids every process to write to the memfd `file`, or to change its size.
pub fn seal(file: &File) -> io::Result<()> {
    Ok(fcntl_add_seals(
        file,
        SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK,
    )?)
}
