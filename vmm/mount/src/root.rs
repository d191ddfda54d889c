//! The served folder, and the only ways in which its files are reached.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, makedev, openat2, statx,
};
use rustix::io::Errno;

const MAX_NAME_BYTES: usize = 255;

/// The folder to serve.
#[derive(Debug)]
pub struct Root {
    /// An open descriptor of it.
    pub folder: OwnedFd,
    /// Whether it is this process's root folder. If not, the process needs `/proc`.
    pub is_process_root: bool,
    /// Whether the guest may change it.
    pub writable: bool,
}

impl Root {
    pub(crate) fn open_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        open_beneath(self.folder.as_fd(), path, flags, Mode::empty())
    }

    /// A path to `file`, which is at `path` in the folder, for calls that take no descriptor. It
    /// can't lead outside, whatever is renamed meanwhile.
    pub(crate) fn safe_path(&self, file: BorrowedFd<'_>, path: &Path) -> PathBuf {
        if self.is_process_root {
            Path::new("/").join(path)
        } else {
            format!("/proc/self/fd/{}", file.as_raw_fd()).into()
        }
    }

    pub(crate) fn check_writable(&self) -> io::Result<()> {
        if !self.writable {
            return Err(Errno::ROFS.into());
        }
        Ok(())
    }
}

/// Opens `path` without following a symlink or leaving `folder`.
pub(crate) fn open_beneath(
    folder: BorrowedFd<'_>,
    path: &Path,
    flags: OFlags,
    mode: Mode,
) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(folder, path, flags, mode, resolve)?)
}

/// The name of one entry of a folder. It has no slash, and is neither `.` nor `..`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Name(Arc<[u8]>);

impl Name {
    pub(crate) fn new(bytes: &[u8]) -> io::Result<Self> {
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') || bytes.contains(&0) {
            return Err(Errno::INVAL.into());
        }
        if bytes.len() > MAX_NAME_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        Ok(Self(bytes.into()))
    }

    pub(crate) fn from_c_str(name: &CStr) -> io::Result<Self> {
        Self::new(name.to_bytes())
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn as_path(&self) -> &Path {
        OsStr::from_bytes(&self.0).as_ref()
    }
}

/// The attributes of a file of any kind.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stat(pub(crate) Statx);

impl Stat {
    pub(crate) fn of(file: impl AsFd) -> io::Result<Self> {
        Self::read(file.as_fd(), Path::new(""))
    }

    pub(crate) fn at(folder: impl AsFd, name: &Name) -> io::Result<Self> {
        Self::read(folder.as_fd(), name.as_path())
    }

    fn read(folder: BorrowedFd<'_>, path: &Path) -> io::Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        let fields = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        Ok(Self(statx(folder, path, flags, fields)?))
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.0.stx_mode.into())
    }

    pub(crate) fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.0.stx_mode.into())
    }

    pub(crate) fn device(&self) -> u64 {
        makedev(self.0.stx_dev_major, self.0.stx_dev_minor)
    }

    pub(crate) fn changed_at(&self) -> (i64, u32) {
        (self.0.stx_ctime.tv_sec, self.0.stx_ctime.tv_nsec)
    }

    pub(crate) fn identity(&self) -> Identity {
        let time = match self.kind() {
            // On overlayfs, a folder's birth time changes when it is first written to.
            FileType::Directory => None,
            // The guest caches a link's target for good, and not every file system has birth times.
            FileType::Symlink => Some(self.0.stx_mtime),
            _ => Some(self.0.stx_btime),
        };
        Identity {
            kind: self.kind().as_raw_mode(),
            inode: self.0.stx_ino,
            made_at: time.map_or((0, 0), |time| (time.tv_sec, time.tv_nsec)),
        }
    }
}

/// Tells a file from one that later takes its name, and perhaps its inode number too. It leaves out
/// the device, whose number may change when the host reboots.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    /// The type bits of the mode.
    pub(crate) kind: u32,
    pub(crate) inode: u64,
    pub(crate) made_at: (i64, u32),
}

impl Identity {
    pub(crate) fn is(&self, kind: FileType) -> bool {
        self.kind == kind.as_raw_mode()
    }
}
