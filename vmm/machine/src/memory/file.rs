//! Files that live in memory.

use std::fs::File;
use std::io::{self, Write};

use rustix::fs::{MemfdFlags, memfd_create};
use spacelet_error::{During, Result};

/// A nameless file that holds `bytes`.
pub fn memory_file(bytes: &[u8]) -> Result<File> {
    let create = || -> io::Result<File> {
        let mut file = File::from(memfd_create("spacelet", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        Ok(file)
    };
    create().during("make a file in memory")
}
