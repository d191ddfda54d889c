//! What the guest reports of a file.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use spacelet_protocol::service::Response;

use super::command::from_bytes;

/// The metadata of a file, a folder or the like, as the untrusted guest reports it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// Its path in full, or from [`changed_files`](crate::Sandbox::changed_files) a relative one.
    pub path: PathBuf,
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner's name, or else number.
    pub owner: String,
    /// Its group's name, or else number.
    pub group: String,
    /// When its contents last changed.
    pub modified: SystemTime,
}

/// What a path leads to.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A plain file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link, with its target.
    Link(PathBuf),
    /// A pipe, a socket or a device.
    Other,
}

impl FileInfo {
    pub(super) fn from_response(response: Response) -> Option<Self> {
        let Response::File(stat) = response else {
            return None;
        };
        Some(Self {
            path: from_bytes(&stat.path),
            kind: match stat.mode & libc::S_IFMT {
                libc::S_IFREG => FileKind::File,
                libc::S_IFDIR => FileKind::Folder,
                libc::S_IFLNK => FileKind::Link(from_bytes(&stat.link.unwrap_or_default())),
                _ => FileKind::Other,
            },
            size: stat.size,
            mode: stat.mode & 0o7777,
            owner: stat.owner,
            group: stat.group,
            modified: system_time(stat.modified).unwrap_or(SystemTime::UNIX_EPOCH),
        })
    }
}

/// `None` if the time is out of range.
fn system_time((seconds, nanos): (i64, u32)) -> Option<SystemTime> {
    let distance = Duration::from_secs(seconds.unsigned_abs());
    let whole_seconds = if seconds >= 0 {
        SystemTime::UNIX_EPOCH.checked_add(distance)
    } else {
        SystemTime::UNIX_EPOCH.checked_sub(distance)
    };
    whole_seconds?.checked_add(Duration::from_nanos(nanos.into()))
}
