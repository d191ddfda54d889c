//! Writes a file whole or not at all: under a temporary name first, and then renamed.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Timespec, Timestamps, futimens};
use rustix::io::Errno;

const TEMP_PREFIX: &str = ".spacelet-upload-";
/// This prefix tells a watch that the file replaces an existing one.
pub const REPLACING_TEMP_PREFIX: &str = ".spacelet-upload-over-";

pub fn is_temp_name(name: &[u8]) -> bool {
    name.starts_with(TEMP_PREFIX.as_bytes())
}

/// A file being written. Dropping it before `commit` removes it, and leaves the target as it was.
pub struct AtomicFile<'a> {
    file: File,
    target: &'a Path,
    /// `None` once committed.
    temp_path: Option<PathBuf>,
}

impl<'a> AtomicFile<'a> {
    /// Also makes the missing parents of `target`.
    pub fn create(target: &'a Path, replaces: bool) -> io::Result<Self> {
        let prefix = if replaces {
            REPLACING_TEMP_PREFIX
        } else {
            TEMP_PREFIX
        };
        let folder = target.parent().ok_or(Errno::ISDIR)?;
        fs::create_dir_all(folder)?;
        let mut attempt = 0_u64;
        loop {
            let temp_path = folder.join(format!("{prefix}{attempt}"));
            let opened = OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&temp_path);
            match opened {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                opened => {
                    return Ok(Self {
                        file: opened?,
                        target,
                        temp_path: Some(temp_path),
                    });
                }
            }
        }
    }

    /// A failure drops the file, which frees its space at once.
    pub fn append(mut self, bytes: &[u8]) -> io::Result<Self> {
        self.file.write_all(bytes)?;
        Ok(self)
    }

    /// A failure is ignored, since only root can change a file's owner.
    pub fn try_to_keep_owner(&self, old: &Metadata) {
        let _ = fchown(&self.file, Some(old.uid()), Some(old.gid()));
    }

    /// Sets the nine permission bits of `mode` and the time, in seconds since 1970, and renames the
    /// file to its target.
    pub fn commit(mut self, mode: u32, modified: Option<i64>) -> io::Result<Metadata> {
        self.file
            .set_permissions(Permissions::from_mode(mode & 0o777))?;
        if let Some(tv_sec) = modified {
            let time = Timespec { tv_sec, tv_nsec: 0 };
            let times = Timestamps {
                last_access: time,
                last_modification: time,
            };
            futimens(&self.file, &times)?;
        }
        if let Some(temp_path) = &self.temp_path {
            fs::rename(temp_path, self.target)?;
        }
        self.temp_path = None;
        self.file.metadata()
    }
}

impl Drop for AtomicFile<'_> {
    fn drop(&mut self) {
        if let Some(temp_path) = &self.temp_path {
            let _ = fs::remove_file(temp_path);
        }
    }
}
