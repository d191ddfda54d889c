//! Finds what is new or changed in the working folder, and sends it to the host.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, fstat, openat, statat};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use spacelet_protocol::{CHUNK, EntryKind, Reply};

use crate::connection::Connection;
use crate::error::{Context, Result};
use crate::profile;

/// No host could create what lies deeper, so such a folder is reported as `Other`.
const LONGEST_PATH: usize = 4096;
/// The host keeps none of it, so it is reported as `Other` too, and costs nothing of the limits.
const REPOSITORY: &CStr = c".git";
const BYTECODE_CACHE: &CStr = c"__pycache__";
/// Where pip, npm and the like keep their own state, which is no program's result.
const TOOL_FOLDERS: [&[u8]; 3] = [b".cache", b".local", b".npm"];

/// The state of each entry at `MarkFiles`, by its path.
#[derive(Default)]
pub struct Marks(BTreeMap<Vec<u8>, Stamp>);

#[derive(PartialEq)]
enum Stamp {
    Folder,
    Leaf {
        inode: u64,
        size: i64,
        modified: (i64, i64),
        changed: (i64, i64),
    },
}

impl Marks {
    pub fn of_working_folder() -> Result<Self> {
        let mut marks = BTreeMap::new();
        walk(&mut |entry| {
            let stamp = entry.stamp();
            // File times move in ticks, and a write within the same tick would go unnoticed.
            while matches!(stamp, Stamp::Leaf { modified, .. } if modified == file_clock()) {
                std::thread::sleep(Duration::from_millis(1));
            }
            marks.insert(entry.path.to_vec(), stamp);
            Ok(())
        })
        .context("list the working folder")?;
        Ok(Self(marks))
    }

    pub fn send_changes(&self, connection: &mut Connection) -> Result<()> {
        let mut last_sent = Vec::new();
        walk(&mut |entry| {
            if self.0.get(entry.path) == Some(&entry.stamp()) {
                return Ok(());
            }
            for parent in unsent_parents(entry.path, &last_sent) {
                announce(connection, parent, EntryKind::Folder)?;
            }
            last_sent = [entry.path, b"/"].concat();
            send_entry(connection, entry)
        })
        .context("send the changes in the working folder")
    }
}

fn file_clock() -> (i64, i64) {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    (now.tv_sec, now.tv_nsec)
}

/// The walk is depth first, so a parent has been sent only if it leads to the last entry sent.
fn unsent_parents<'a>(path: &'a [u8], last_sent: &[u8]) -> impl Iterator<Item = &'a [u8]> {
    (0..path.len())
        .filter(move |&end| path[end] == b'/' && !last_sent.starts_with(&path[..=end]))
        .map(|end| &path[..end])
}

fn announce(connection: &mut Connection, path: &[u8], kind: EntryKind) -> io::Result<()> {
    let path = path.to_vec().into();
    connection.send(&Reply::Changed { path, kind })
}

fn send_entry(connection: &mut Connection, entry: &Entry) -> io::Result<()> {
    if entry.is_folder() {
        return announce(connection, entry.path, EntryKind::Folder);
    }
    if entry.kind() != FileType::RegularFile {
        return announce(connection, entry.path, EntryKind::Other);
    }
    let file = File::from(open(entry.parent, entry.name, OFlags::NONBLOCK)?);
    let size = entry.stat.st_size as u64;
    announce(connection, entry.path, EntryKind::File { size })?;
    // Should the file shrink meanwhile, zeros make up the size that was announced.
    let mut content = file.chain(io::repeat(0));
    for offset in (0..size).step_by(CHUNK) {
        let mut chunk = vec![0; (size - offset).min(CHUNK as u64) as usize];
        content.read_exact(&mut chunk)?;
        connection.send(&Reply::Data(chunk.into()))?;
    }
    Ok(())
}

struct Entry<'a> {
    parent: BorrowedFd<'a>,
    name: &'a CStr,
    /// Relative to the working folder.
    path: &'a [u8],
    stat: Stat,
}

impl Entry<'_> {
    fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
            && self.path.len() < LONGEST_PATH
            && self.name != REPOSITORY
    }

    fn stamp(&self) -> Stamp {
        if self.is_folder() {
            return Stamp::Folder;
        }
        Stamp::Leaf {
            inode: self.stat.st_ino,
            size: self.stat.st_size,
            modified: (self.stat.st_mtime, self.stat.st_mtime_nsec as i64),
            changed: (self.stat.st_ctime, self.stat.st_ctime_nsec as i64),
        }
    }
}

type Visitor<'a> = dyn FnMut(&Entry) -> io::Result<()> + 'a;

fn open(parent: impl AsFd, name: impl rustix::path::Arg, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?)
}

/// Visits every entry, depth first and in the order of their names, following no link and
/// entering no other file system.
fn walk(visit: &mut Visitor) -> io::Result<()> {
    // The dot lets the working folder itself be a link.
    let top = profile::current().account.folder.join(".");
    let top = open(CWD, &top, OFlags::DIRECTORY)?;
    let device = fstat(&top)?.st_dev;
    let mut levels = vec![Level::new(top, 0)?];
    let mut path = Vec::new();
    while let Some(level) = levels.last_mut() {
        let Some(name) = level.names.pop() else {
            levels.pop();
            continue;
        };
        path.truncate(level.prefix_length);
        path.extend_from_slice(name.as_bytes());
        let stat = match statat(&level.folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => continue,
            stat => stat?,
        };
        let entry = Entry {
            parent: level.folder.as_fd(),
            name: &name,
            path: &path,
            stat,
        };
        if !entry.is_folder() {
            visit(&entry)?;
        } else if stat.st_dev == device
            && entry.name != BYTECODE_CACHE
            && !TOOL_FOLDERS.contains(&entry.path)
        {
            visit(&entry)?;
            let folder = open(entry.parent, entry.name, OFlags::DIRECTORY)?;
            path.push(b'/');
            levels.push(Level::new(folder, path.len())?);
        }
    }
    Ok(())
}

/// A folder on the way down, with the names yet to visit, the next one last.
struct Level {
    folder: OwnedFd,
    names: Vec<CString>,
    prefix_length: usize,
}

impl Level {
    fn new(folder: OwnedFd, prefix_length: usize) -> io::Result<Self> {
        let mut names = Vec::new();
        for entry in Dir::read_from(&folder)? {
            let name = entry?.file_name().to_owned();
            if !matches!(name.as_bytes(), b"." | b"..") {
                names.push(name);
            }
        }
        names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(Self {
            folder,
            names,
            prefix_length,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::unsent_parents;

    #[test]
    fn each_parent_is_sent_once() {
        let unsent = |last: &str| -> Vec<_> { unsent_parents(b"a/b/c", last.as_bytes()).collect() };
        assert_eq!(unsent(""), [&b"a"[..], b"a/b"]);
        assert_eq!(unsent("ab/"), [&b"a"[..], b"a/b"]);
        assert_eq!(unsent("a/a/z/"), [b"a/b"]);
        assert!(unsent("a/b/").is_empty());
    }
}
