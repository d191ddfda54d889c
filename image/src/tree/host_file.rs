//! A file of the host that is opened only when it is read, since there may be very many.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

pub(crate) struct HostFile {
    pub(crate) folder: Arc<File>,
    /// Relative to `folder`.
    pub(crate) path: PathBuf,
    /// Its size when it was listed.
    pub(crate) size: u64,
}

impl HostFile {
    /// No link is followed, even if one has replaced a parent since the listing.
    pub(super) fn open(&self) -> io::Result<impl Read + use<>> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let file = openat2(&self.folder, &self.path, flags, Mode::empty(), resolve)?;
        Ok(File::from(file).take(self.size))
    }
}
