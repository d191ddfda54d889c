//! Files and folders that the host sends. The caller takes on the user's rights first.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Timespec, Timestamps, futimens};
use rustix::io::Errno;
use spacelet_guest_init::{HOME, Request};

use crate::connection::Connection;
use crate::error::{Context, Result};

fn resolve(path: &[u8]) -> PathBuf {
    Path::new(HOME).join(OsStr::from_bytes(path))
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
    let mut draft = Draft::beside(&path);
    let outcome = loop {
        match connection.receive()? {
            Request::Data(bytes) => draft = draft.and_then(|draft| draft.append(&bytes)),
            Request::DataEnd => break draft.and_then(|it| it.publish(&path, mode, modified)),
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
struct Draft {
    file: File,
    path: Option<PathBuf>,
}

impl Draft {
    fn beside(target: &Path) -> io::Result<Self> {
        let folder = target.parent().ok_or(Errno::ISDIR)?;
        fs::create_dir_all(folder)?;
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        let mut attempt = 0_u64;
        loop {
            let path = folder.join(format!(".spacelet-upload-{attempt}"));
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

    fn append(mut self, bytes: &[u8]) -> io::Result<Self> {
        self.file.write_all(bytes)?;
        Ok(self)
    }

    fn publish(mut self, target: &Path, mode: u32, modified: i64) -> io::Result<()> {
        let time = Timespec {
            tv_sec: modified,
            tv_nsec: 0,
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        self.file
            .set_permissions(Permissions::from_mode(mode & 0o777))?;
        futimens(&self.file, &times)?;
        if let Some(path) = &self.path {
            fs::rename(path, target)?;
        }
        self.path = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}
