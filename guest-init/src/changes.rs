//! Finds what is new or changed in the working folder.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, fstat, openat, statat};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Result};
use crate::user::profile;

/// No host could create what lies deeper, so such a folder is reported as `Other`.
const MAX_PATH_BYTES: usize = 4096;
/// The host discards a Git repository, so it is reported as `Other` and doesn't count against the
/// limits.
const GIT_FOLDER: &CStr = c".git";
const BYTECODE_CACHE: &CStr = c"__pycache__";
/// Where pip, npm and the like keep their own state, which is no program's result.
const TOOL_FOLDERS: [&[u8]; 3] = [b".cache", b".local", b".npm"];

/// The state of each entry at `MarkFiles`, by its path.
#[derive(Default)]
pub struct Baseline(BTreeMap<Vec<u8>, Version>);

/// Differs once an entry has changed.
#[derive(PartialEq)]
enum Version {
    Folder,
    NonFolder {
        inode: u64,
        size: i64,
        modified: (i64, i64),
        changed: (i64, i64),
    },
}

impl Baseline {
    pub fn of_working_folder() -> Result<Self> {
        let mut versions = BTreeMap::new();
        walk(&mut |entry| {
            let version = entry.version();
            // File times move in ticks, and a write within the same tick would go unnoticed.
            while matches!(version, Version::NonFolder { modified, .. } if modified == file_clock())
            {
                std::thread::sleep(Duration::from_millis(1));
            }
            versions.insert(entry.path.to_vec(), version);
            Ok(())
        })
        .context("list the working folder")?;
        Ok(Self(versions))
    }

    /// Visits what is new or changed, depth first.
    pub fn visit_changes(&self, visit: &mut Visitor) -> io::Result<()> {
        walk(&mut |entry| {
            if self.0.get(entry.path) == Some(&entry.version()) {
                return Ok(());
            }
            visit(entry)
        })
    }
}

fn file_clock() -> (i64, i64) {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    (now.tv_sec, now.tv_nsec)
}

pub struct Entry<'a> {
    parent: BorrowedFd<'a>,
    name: &'a CStr,
    /// Relative to the working folder.
    pub path: &'a [u8],
    pub stat: Stat,
}

impl Entry<'_> {
    pub fn open(&self, flags: OFlags) -> io::Result<OwnedFd> {
        open(self.parent, self.name, flags)
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
            && self.path.len() < MAX_PATH_BYTES
            && self.name != GIT_FOLDER
    }

    fn version(&self) -> Version {
        if self.is_folder() {
            return Version::Folder;
        }
        Version::NonFolder {
            inode: self.stat.st_ino,
            size: self.stat.st_size,
            modified: (self.stat.st_mtime, self.stat.st_mtime_nsec as i64),
            changed: (self.stat.st_ctime, self.stat.st_ctime_nsec as i64),
        }
    }
}

pub type Visitor<'a> = dyn FnMut(&Entry) -> io::Result<()> + 'a;

fn open(parent: impl AsFd, name: impl rustix::path::Arg, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?)
}

/// Visits every entry, depth first and in the order of their names, following no link and
/// entering no other file system.
fn walk(visit: &mut Visitor) -> io::Result<()> {
    // The final dot lets the working folder itself be a link.
    let root = profile::current().account.folder.join(".");
    let root = open(CWD, &root, OFlags::DIRECTORY)?;
    let device = fstat(&root)?.st_dev;
    let mut stack = vec![OpenFolder::new(root, 0)?];
    let mut path = Vec::new();
    while let Some(current) = stack.last_mut() {
        let Some(name) = current.names.pop() else {
            stack.pop();
            continue;
        };
        path.truncate(current.prefix_length);
        path.extend_from_slice(name.as_bytes());
        let stat = match statat(&current.folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => continue,
            stat => stat?,
        };
        let entry = Entry {
            parent: current.folder.as_fd(),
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
            stack.push(OpenFolder::new(folder, path.len())?);
        }
    }
    Ok(())
}

/// A folder that the walk is in. `names` holds its unvisited entries, with the next one last.
struct OpenFolder {
    folder: OwnedFd,
    names: Vec<CString>,
    prefix_length: usize,
}

impl OpenFolder {
    fn new(folder: OwnedFd, prefix_length: usize) -> io::Result<Self> {
        let mut names = Vec::new();
        for entry in Dir::read_from(&folder)? {
            let name = entry?.file_name().to_owned();
            if !matches!(name.as_bytes(), b"." | b"..") {
                names.push(name);
            }
        }
        names.sort_unstable_by(|left, right| right.cmp(left));
        Ok(Self {
            folder,
            names,
            prefix_length,
        })
    }
}
