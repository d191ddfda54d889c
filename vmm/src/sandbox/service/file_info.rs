//! What the guest reports of a file.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use spacelet_error::Result;
use spacelet_protocol::service::Answer;

use super::command::os;
use super::line::Line;

/// The particulars of a file, a folder or the like. They are the guest's own word.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// Its path in full.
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

impl Line {
    pub(super) async fn file(&mut self) -> Result<FileInfo> {
        describe(self.receive().await?).ok_or_else(|| self.out_of_turn())
    }
}

pub(super) fn describe(answer: Answer) -> Option<FileInfo> {
    let Answer::File(stat) = answer else {
        return None;
    };
    let (seconds, nanos) = stat.modified;
    let distance = Duration::from_secs(seconds.unsigned_abs());
    let modified = match seconds {
        0.. => SystemTime::UNIX_EPOCH.checked_add(distance),
        _ => SystemTime::UNIX_EPOCH.checked_sub(distance),
    };
    let modified = modified.and_then(|time| time.checked_add(Duration::from_nanos(nanos.into())));
    Some(FileInfo {
        path: os(&stat.path),
        kind: match (stat.mode & libc::S_IFMT, stat.link) {
            (libc::S_IFREG, _) => FileKind::File,
            (libc::S_IFDIR, _) => FileKind::Folder,
            (libc::S_IFLNK, target) => FileKind::Link(os(&target.unwrap_or_default())),
            _ => FileKind::Other,
        },
        size: stat.size,
        mode: stat.mode & 0o7777,
        owner: stat.owner,
        group: stat.group,
        modified: modified.unwrap_or(SystemTime::UNIX_EPOCH),
    })
}
