//! Measures and removes whole trees, of any depth, with a few descriptors and no recursion.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, Stat, chmod, fstat, openat, statat, unlinkat,
};
use rustix::io::Errno;

/// Opens a folder whatever its mode, for use in other calls.
pub const FOLDER_HANDLE: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
/// Even an empty file takes an inode and a name.
pub const MIN_ENTRY_BYTES: u64 = 4096;

/// A device and an inode number.
type FileId = (u64, u64);

/// What one pass over a tree found.
#[derive(Default)]
pub struct Measurement {
    /// What the entries take of the disk.
    pub bytes: u64,
    /// Each folder's change time, read after its entries.
    change_times: BTreeMap<FileId, (i64, u64)>,
}

impl Measurement {
    /// Whether no folder's list of names has changed since the `earlier` pass read it. Otherwise a
    /// file may have been moved out of this pass's way.
    pub fn confirms(&self, earlier: &Self) -> bool {
        self.change_times == earlier.change_times
    }
}

/// A folder on the way from the top of a walk to the current folder.
struct Level {
    id: FileId,
    name: OsString,
    unvisited: Vec<OsString>,
}

pub fn measure(top: OwnedFd) -> io::Result<Measurement> {
    let mut measurement = Measurement::default();
    let mut linked_files = HashSet::new();
    let visit = |folder: &OwnedFd| {
        let mut subfolders = Vec::new();
        for name in names(folder)? {
            let stat = match statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => stat?,
            };
            let is_folder = FileType::from_raw_mode(stat.st_mode).is_dir();
            let is_counted = !is_folder && stat.st_nlink > 1 && !linked_files.insert(id_of(&stat));
            let bytes = if is_counted { 0 } else { stat.st_blocks * 512 };
            measurement.bytes += MIN_ENTRY_BYTES.max(bytes as u64);
            if is_folder {
                subfolders.push(name);
            }
        }
        let stat = fstat(folder)?;
        let time = (stat.st_ctime, stat.st_ctime_nsec);
        // A guest that kept moving a folder ahead of the walk would make it endless.
        match measurement.change_times.insert(id_of(&stat), time) {
            Some(_) => Err(renamed_meanwhile()),
            None => Ok(subfolders),
        }
    };
    walk(top, 0o500, visit, |_, _| Ok(()))?;
    Ok(measurement)
}

pub fn remove(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    if !is_folder_else_unlink(parent, name)? {
        return Ok(());
    }
    let visit = |folder: &OwnedFd| {
        let mut subfolders = Vec::new();
        for name in names(folder)? {
            match is_folder_else_unlink(folder, &name) {
                Ok(true) => subfolders.push(name),
                Ok(false) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(subfolders)
    };
    let remove_empty =
        |parent: &OwnedFd, name: &OsStr| match unlinkat(parent, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        };
    walk(open_subfolder(parent, name)?, 0o700, visit, remove_empty)?;
    remove_empty(parent, name)
}

fn is_folder_else_unlink(parent: &OwnedFd, name: &OsStr) -> Result<bool, Errno> {
    match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => Ok(true),
        unlinked => unlinked.map(|()| false),
    }
}

/// Calls `visit` on each folder, which returns the names of the subfolders. Calls `leave` with a
/// subfolder's parent and name once all below it is visited.
///
/// Each folder is first given the permission bits `needed_mode`.
fn walk(
    top: OwnedFd,
    needed_mode: u32,
    mut visit: impl FnMut(&OwnedFd) -> io::Result<Vec<OsString>>,
    leave: impl Fn(&OwnedFd, &OsStr) -> io::Result<()>,
) -> io::Result<()> {
    let mut enter = |folder: &OwnedFd, name| -> io::Result<Level> {
        let stat = fstat(folder)?;
        if stat.st_mode & needed_mode != needed_mode {
            set_mode(folder, stat.st_mode | needed_mode)?;
        }
        Ok(Level {
            id: id_of(&stat),
            name,
            unvisited: visit(folder)?,
        })
    };
    let mut current = enter(&top, OsString::new())?;
    let mut ancestors = Vec::new();
    let mut folder = top;
    loop {
        if let Some(name) = current.unvisited.pop() {
            folder = match open_subfolder(&folder, &name) {
                Err(Errno::NOENT | Errno::NOTDIR) => continue,
                opened => opened?,
            };
            ancestors.push(std::mem::replace(&mut current, enter(&folder, name)?));
            continue;
        }
        let Some(parent) = ancestors.pop() else {
            return Ok(());
        };
        folder = open_subfolder(&folder, "..".as_ref())?;
        // After a rename, going up as many levels as the walk went down could pass the top.
        if id_of(&fstat(&folder)?) != parent.id {
            return Err(renamed_meanwhile());
        }
        leave(&folder, &current.name)?;
        current = parent;
    }
}

pub fn names(folder: &OwnedFd) -> io::Result<Vec<OsString>> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut names = Vec::new();
    for entry in Dir::new(openat(folder, ".", flags, Mode::empty())?)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).into()),
        }
    }
    Ok(names)
}

/// `fchmod` refuses a descriptor that was opened with `O_PATH`.
pub fn set_mode(handle: &OwnedFd, mode: u32) -> io::Result<()> {
    Ok(chmod(path_of(handle), Mode::from_raw_mode(mode))?)
}

/// A path that leads to this very file, whatever has been renamed since it was opened.
pub fn path_of(handle: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

pub fn renamed_meanwhile() -> io::Error {
    io::Error::new(ErrorKind::ResourceBusy, "a folder was renamed meanwhile")
}

fn open_subfolder(parent: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    openat(
        parent,
        name,
        FOLDER_HANDLE | OFlags::NOFOLLOW,
        Mode::empty(),
    )
}

fn id_of(stat: &Stat) -> FileId {
    (stat.st_dev, stat.st_ino)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_walk_stops_when_its_folder_is_moved_up() {
        let outside = tempfile::tempdir().unwrap();
        let top = outside.path().join("top");
        fs::create_dir_all(top.join("a/b/c")).unwrap();
        let mut visits = 0;
        let visit = |folder: &OwnedFd| {
            visits += 1;
            if visits == 4 {
                fs::rename(top.join("a/b/c"), top.join("c")).unwrap();
            }
            names(folder)
        };
        let handle = rustix::fs::open(&top, FOLDER_HANDLE, Mode::empty()).unwrap();
        let leave = |_: &OwnedFd, name: &OsStr| panic!("{name:?} was left for another parent");
        let error = walk(handle, 0o500, visit, leave).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceBusy);
    }
}
