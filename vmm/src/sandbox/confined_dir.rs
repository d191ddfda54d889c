//! The host folder to which a guest's files are written. Whatever their names, and whatever the
//! folder holds already, nothing is written outside it and no link is followed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, open, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

use crate::util::random_bytes;

const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;
const FOLDER_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// A relative path made only of plain names.
#[derive(Debug, Clone, Copy)]
pub(super) struct ConfinedPath<'a>(&'a Path);

impl<'a> ConfinedPath<'a> {
    pub(super) fn new(path: &'a [u8]) -> Option<Self> {
        let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        path.split(|&byte| byte == b'/')
            .all(is_plain)
            .then(|| Self(Path::new(OsStr::from_bytes(path))))
    }

    /// The path for reports. An ellipsis replaces whatever is beyond the length of a valid path.
    pub(super) fn shortened(self) -> PathBuf {
        match self
            .0
            .as_os_str()
            .as_bytes()
            .split_at_checked(MAX_PATH_BYTES)
        {
            Some((start, [_, ..])) => OsStr::from_bytes(&[start, b"..."].concat()).into(),
            _ => self.0.into(),
        }
    }

    /// Whether ordinary tools could open the path, and it is outside any `.git` folder, whose
    /// config names commands for git to run.
    pub(super) fn is_safe_to_keep(self) -> bool {
        let is_usable =
            |name: &OsStr| name.len() <= MAX_NAME_BYTES && !name.eq_ignore_ascii_case(".git");
        self.0.as_os_str().len() <= MAX_PATH_BYTES && self.0.iter().all(is_usable)
    }
}

/// An open folder, below which files are made by descriptor.
pub(super) struct ConfinedDir(OwnedFd);

impl ConfinedDir {
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        Ok(Self(open(folder, FOLDER_FLAGS, Mode::empty())?))
    }

    pub(super) fn make_folder(&self, path: ConfinedPath<'_>) -> io::Result<()> {
        self.open_folder(path.0).map(drop)
    }

    /// Starts a file, which replaces any file of that name only when it is complete.
    pub(super) fn start_file<'a>(&self, path: ConfinedPath<'a>) -> io::Result<PartialFile<'a>> {
        let name = path.0.file_name().ok_or(Errno::INVAL)?;
        let folder = self.open_folder(path.0.parent().ok_or(Errno::INVAL)?)?;
        let random = random_bytes().map_err(io::Error::other)?;
        let temp_name = format!(".spacelet-{:x}.part", u64::from_ne_bytes(random));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = openat(&folder, &temp_name, flags, Mode::from(0o666))?.into();
        Ok(PartialFile {
            file,
            folder,
            temp_name,
            name,
        })
    }

    /// How many folders would have to be made for `path` to have a parent.
    pub(super) fn missing_parents(&self, path: ConfinedPath<'_>) -> u64 {
        let parents = path
            .0
            .ancestors()
            .skip(1)
            .filter(|parent| *parent != Path::new(""));
        let is_missing =
            |parent: &&Path| statat(&self.0, *parent, AtFlags::SYMLINK_NOFOLLOW).is_err();
        parents.take_while(is_missing).count() as u64
    }

    /// Makes each missing folder on the way.
    fn open_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let mut folder = self.0.try_clone()?;
        for name in path {
            match mkdirat(&folder, name, Mode::from(0o777)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            folder = openat(
                &folder,
                name,
                FOLDER_FLAGS | OFlags::NOFOLLOW,
                Mode::empty(),
            )?;
        }
        Ok(folder)
    }
}

/// Removed when dropped, unless it was finished.
pub(super) struct PartialFile<'a> {
    pub(super) file: File,
    folder: OwnedFd,
    temp_name: String,
    name: &'a OsStr,
}

impl PartialFile<'_> {
    pub(super) fn finish(self) -> io::Result<()> {
        Ok(renameat(
            &self.folder,
            &self.temp_name,
            &self.folder,
            self.name,
        )?)
    }
}

impl Drop for PartialFile<'_> {
    fn drop(&mut self) {
        let _ = unlinkat(&self.folder, &self.temp_name, AtFlags::empty());
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::symlink;

    use super::*;

    fn confined(path: &str) -> ConfinedPath<'_> {
        ConfinedPath::new(path.as_bytes()).unwrap()
    }

    fn put(target: &ConfinedDir, path: &str) -> io::Result<()> {
        let mut partial = target.start_file(confined(path))?;
        partial.file.write_all(b"new")?;
        partial.finish()
    }

    #[test]
    fn only_plain_relative_paths_are_accepted() {
        for path in [
            "",
            "/etc/passwd",
            "..",
            "a/../../b",
            "a/./b",
            "a//b",
            "a/",
            ".",
            "a\0b",
        ] {
            assert!(ConfinedPath::new(path.as_bytes()).is_none(), "{path:?}");
        }
        assert_eq!(confined("..a/b..").shortened(), Path::new("..a/b.."));
    }

    #[test]
    fn git_folders_and_overlong_names_are_not_kept() {
        for path in [
            ".git",
            "a/.GIT/config",
            &"n".repeat(256),
            &["n"; 2049].join("/"),
        ] {
            assert!(!confined(path).is_safe_to_keep(), "{path:?}");
        }
        assert!(confined("a/.gitignore").is_safe_to_keep());
    }

    #[test]
    fn links_already_in_the_folder_are_never_followed() {
        let folder = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        let victim = outside.path().join("victim");
        fs::write(&victim, "old").unwrap();
        symlink(outside.path(), folder.path().join("folder-link")).unwrap();
        symlink(&victim, folder.path().join("file-link")).unwrap();
        fs::hard_link(&victim, folder.path().join("hard-link")).unwrap();

        let target = ConfinedDir::create(folder.path()).unwrap();
        assert!(put(&target, "folder-link/victim").is_err());
        assert!(target.make_folder(confined("folder-link/sub")).is_err());
        for name in ["file-link", "hard-link"] {
            put(&target, name).unwrap();
            assert_eq!(fs::read(folder.path().join(name)).unwrap(), b"new");
        }
        assert_eq!(fs::read(victim).unwrap(), b"old");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_unfinished_file_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let target = ConfinedDir::create(folder.path()).unwrap();
        target
            .start_file(confined("a"))
            .unwrap()
            .file
            .write_all(b"half")
            .unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
