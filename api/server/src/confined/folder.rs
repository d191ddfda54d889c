//! Calls on single paths. The kernel keeps each lookup beneath the folder.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, fsync, linkat, mkdirat, open, openat, openat2,
    readlinkat, renameat, symlinkat, unlinkat,
};
use rustix::io::Errno;

use super::path::ConfinedPath;
use super::tree::{self, FOLDER_HANDLE, Measurement};

/// The kernel gives up on a lookup through `..` if anything is renamed meanwhile.
const MAX_LOOKUP_ATTEMPTS: usize = 100;

/// An open folder. Links are followed only while they stay inside it.
pub struct ConfinedFolder {
    root: OwnedFd,
    resolve: ResolveFlags,
}

/// What is at a path.
pub struct EntryInfo {
    /// The path.
    pub path: ConfinedPath,
    /// For a link, that of the link itself.
    pub metadata: Metadata,
    /// Where a link points.
    pub target: Option<PathBuf>,
}

impl ConfinedFolder {
    /// `folder` itself is trusted, and may be reached through links.
    pub fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            root: open(folder, FOLDER_HANDLE, Mode::empty())?,
            resolve: ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS,
        })
    }

    /// Follows no link at all.
    #[must_use]
    pub fn without_links(mut self) -> Self {
        self.resolve |= ResolveFlags::NO_SYMLINKS;
        self
    }

    /// Opens a plain file for reading.
    pub fn open_file(&self, path: &ConfinedPath) -> io::Result<File> {
        let handle = File::from(self.look_up(path, OFlags::PATH)?);
        match handle.metadata()?.file_type() {
            kind if kind.is_file() => File::open(tree::path_of(&handle)),
            kind if kind.is_dir() => Err(Errno::ISDIR.into()),
            _ => Err(io::Error::new(
                ErrorKind::InvalidInput,
                "it is not a plain file",
            )),
        }
    }

    /// Opens a folder for reading.
    pub(crate) fn open_folder(&self, path: &ConfinedPath) -> io::Result<File> {
        File::open(tree::path_of(&self.look_up(path, FOLDER_HANDLE)?))
    }

    /// Describes what is at `path`, without following a link there.
    pub fn describe(&self, path: &ConfinedPath) -> io::Result<EntryInfo> {
        let handle = File::from(self.look_up(path, OFlags::PATH | OFlags::NOFOLLOW)?);
        let metadata = handle.metadata()?;
        let target = if metadata.is_symlink() {
            let text = readlinkat(&handle, "", Vec::new())?;
            Some(OsString::from_vec(text.into_bytes()).into())
        } else {
            None
        };
        Ok(EntryInfo {
            path: path.clone(),
            metadata,
            target,
        })
    }

    /// The names in a folder, sorted.
    pub fn names(&self, path: &ConfinedPath) -> io::Result<Vec<OsString>> {
        let mut names = tree::names(&self.look_up(path, FOLDER_HANDLE)?)?;
        names.sort_unstable();
        Ok(names)
    }

    /// Makes a folder whose parent exists.
    pub fn make_folder(&self, path: &ConfinedPath) -> io::Result<()> {
        let (parent, name) = self.parent(path, Errno::EXIST)?;
        Ok(mkdirat(parent, name, Mode::from(0o777))?)
    }

    /// The folders that must be made for `path` to be one, outermost first.
    pub fn missing_folders(&self, path: &ConfinedPath) -> io::Result<Vec<ConfinedPath>> {
        let mut missing = Vec::new();
        let mut folder = path.clone();
        while let Err(error) = self.look_up(&folder, FOLDER_HANDLE) {
            match folder.split() {
                Some((parent, _)) if error.kind() == ErrorKind::NotFound => {
                    missing.push(std::mem::replace(&mut folder, parent));
                }
                _ => return Err(error),
            }
        }
        missing.reverse();
        Ok(missing)
    }

    /// Makes a folder and its parents, unless they exist.
    pub fn make_folders(&self, path: &ConfinedPath) -> io::Result<()> {
        for folder in self.missing_folders(path)? {
            match self.make_folder(&folder) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    self.look_up(&folder, FOLDER_HANDLE)?;
                }
                made => made?,
            }
        }
        Ok(())
    }

    /// Makes a symbolic link, in place of any file or link at `path`.
    pub fn make_link(&self, path: &ConfinedPath, target: &Path) -> io::Result<()> {
        let (parent, name) = self.parent(path, Errno::ISDIR)?;
        match symlinkat(target, &parent, name) {
            Err(Errno::EXIST) => {
                unlinkat(&parent, name, AtFlags::empty())?;
                Ok(symlinkat(target, &parent, name)?)
            }
            made => Ok(made?),
        }
    }

    /// Gives the file at `existing` the further name `path`, which must be free.
    pub(crate) fn make_hard_link(
        &self,
        path: &ConfinedPath,
        existing: &ConfinedPath,
    ) -> io::Result<()> {
        let (old_parent, old_name) = self.parent(existing, Errno::PERM)?;
        let (parent, name) = self.parent(path, Errno::EXIST)?;
        Ok(linkat(
            old_parent,
            old_name,
            parent,
            name,
            AtFlags::empty(),
        )?)
    }

    /// Moves the trusted file `draft` to `path`, in place of any file or link there.
    pub fn replace(&self, path: &ConfinedPath, draft: &Path) -> io::Result<()> {
        let (parent, name) = self.parent(path, Errno::ISDIR)?;
        Ok(renameat(CWD, draft, parent, name)?)
    }

    /// Gives the trusted file `draft` the further name `path`, which must be free.
    pub fn add(&self, path: &ConfinedPath, draft: &Path) -> io::Result<()> {
        let (parent, name) = self.parent(path, Errno::EXIST)?;
        Ok(linkat(CWD, draft, parent, name, AtFlags::empty())?)
    }

    /// Makes the name `path` durable, if its folder can be synced.
    pub fn sync_name(&self, path: &ConfinedPath) -> io::Result<()> {
        let (parent, _) = self.parent(path, Errno::INVAL)?;
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        match openat(parent, ".", flags, Mode::empty()).and_then(fsync) {
            Err(Errno::INVAL | Errno::ACCESS) => Ok(()),
            synced => Ok(synced?),
        }
    }

    /// Sets the nine permission bits.
    pub fn set_mode(&self, path: &ConfinedPath, mode: u32) -> io::Result<()> {
        tree::set_mode(&self.look_up(path, OFlags::PATH)?, mode & 0o777)
    }

    /// Removes a file, a link, or a folder with all that it holds, whatever the modes in it.
    pub fn remove(&self, path: &ConfinedPath) -> io::Result<()> {
        let (parent, name) = self.parent(path, Errno::BUSY)?;
        tree::remove(&parent, name)
    }

    /// Adds up what the folder holds. Folders that their owner can't read or search are given
    /// those permissions.
    pub(crate) fn measure(&self) -> io::Result<Measurement> {
        tree::measure(self.root.try_clone()?)
    }

    /// The folder that holds `path`, and the name in it. `at_root` is the error if there is none.
    fn parent<'a>(
        &self,
        path: &'a ConfinedPath,
        at_root: Errno,
    ) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.split().ok_or(at_root)?;
        Ok((self.look_up(&parent, FOLDER_HANDLE)?, name))
    }

    fn look_up(&self, path: &ConfinedPath, flags: OFlags) -> io::Result<OwnedFd> {
        let path = match path.split() {
            Some(_) => path.as_path(),
            None => return self.root.try_clone(),
        };
        let flags = flags | OFlags::CLOEXEC;
        let refused = |cause| Err(io::Error::new(ErrorKind::PermissionDenied, cause));
        for _ in 0..MAX_LOOKUP_ATTEMPTS {
            match openat2(&self.root, path, flags, Mode::empty(), self.resolve) {
                Err(Errno::AGAIN) => {}
                Err(Errno::XDEV) => return refused("a link in the path leads outside"),
                Err(Errno::LOOP) if self.resolve.contains(ResolveFlags::NO_SYMLINKS) => {
                    return refused("the path holds a link");
                }
                opened => return Ok(opened?),
            }
        }
        Err(tree::renamed_meanwhile())
    }
}
