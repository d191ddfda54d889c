//! File operations that several parts of guest-init share.

pub mod atomic;
pub mod xattr;

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use spacelet_protocol::Bytes;

use crate::error::{Context, Result};

/// guest-init's own folder, which is in memory.
pub const RUNTIME_FOLDER: &str = "/run/spacelet";

/// A path, an argument or a variable from the protocol.
pub fn os_str(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}

/// A path for the protocol.
pub fn path_bytes(path: &Path) -> Bytes {
    Bytes::from(path.as_os_str().as_bytes())
}

/// Makes a folder and its missing parents.
pub fn make_folder(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    fs::create_dir_all(path).context(format_args!("make {:.4096}", path.to_string_lossy()))
}

pub fn make_parents(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
}

/// Makes a FIFO that only its owner can open. The descriptor doesn't block, and is open for writing
/// too, so that reads never see the end of the stream.
pub fn make_fifo(path: &str) -> io::Result<OwnedFd> {
    mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}
