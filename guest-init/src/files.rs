//! Files and folders that the host sends. The caller takes on the user's rights first.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Timespec, Timestamps, futimens};
use rustix::io::Errno;
use spacelet_protocol::Request;

use crate::connection::Connection;
use crate::error::{Context, Result};
use crate::profile;

const DRAFT: &str = ".spacelet-upload-";
/// The name's start tells a watch that the file is not a new one.
pub const REPLACING_DRAFT: &str = ".spacelet-upload-over-";

pub fn is_draft(name: &[u8]) -> bool {
    name.starts_with(DRAFT.as_bytes())
}

fn resolve(path: &[u8]) -> PathBuf {
    (profile::current().account.folder).join(OsStr::from_bytes(path))
}

pub fn make_folder(path: &[u8]) -> Result<()> {
    let path = resolve(path);
    fs::create_dir_all(&path).context(format_args!("make {:.4096}", path.to_string_lossy()))
}

/// Receives a file's data to its end, even after a failure. The outer error is the connection's.
pub fn receive(
    connection: &mut Connection,
    path: &[u8],
    mode: u32,
    modified: i64,
) -> io::Result<Result<()>> {
    let path = resolve(path);
    let mut draft = Draft::beside(&path, false);
    let outcome = loop {
        match connection.receive()? {
            Request::Data(bytes) => draft = draft.and_then(|draft| draft.append(&bytes)),
            Request::DataEnd => {
                break draft.and_then(|it| it.publish(&path, mode, Some(modified)).map(drop));
            }
            Request::DataAbort => break draft.and(Err(Errno::CANCELED.into())),
            Request::Input(_) | Request::InputEnd | Request::Signal(_) | Request::Kill => {}
            other => {
                connection.put_back(vec![other]);
                break Err(Errno::PROTO.into());
            }
        }
    };
    Ok(outcome.context(format_args!("write {:.4096}", path.to_string_lossy())))
}

/// A file under a temporary name, which is removed unless it is published.
pub struct Draft {
    file: File,
    path: Option<PathBuf>,
}

impl Draft {
    pub fn beside(target: &Path, replaces: bool) -> io::Result<Self> {
        let prefix = if replaces { REPLACING_DRAFT } else { DRAFT };
        let folder = target.parent().ok_or(Errno::ISDIR)?;
        fs::create_dir_all(folder)?;
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        let mut attempt = 0_u64;
        loop {
            let path = folder.join(format!("{prefix}{attempt}"));
            match options.open(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                opened => {
                    return Ok(Self {
                        file: opened?,
                        path: Some(path),
                    });
                }
            }
        }
    }

    pub fn append(mut self, bytes: &[u8]) -> io::Result<Self> {
        self.file.write_all(bytes)?;
        Ok(self)
    }

    /// Only root can give a file away.
    pub fn try_to_keep_owner(&self, old: &Metadata) {
        let _ = fchown(&self.file, Some(old.uid()), Some(old.gid()));
    }

    pub fn publish(
        mut self,
        target: &Path,
        mode: u32,
        modified: Option<i64>,
    ) -> io::Result<Metadata> {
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
        if let Some(path) = &self.path {
            fs::rename(path, target)?;
        }
        self.path = None;
        self.file.metadata()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}
