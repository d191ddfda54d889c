//! The host folder in which a guest's files land. Whatever their names, and whatever the folder
//! holds already, nothing is written outside it and no link is followed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, open, openat, renameat, statat, unlinkat};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

const LONGEST_PATH: usize = 4095;
const LONGEST_NAME: usize = 255;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// A relative path made only of plain names.
#[derive(Debug, Clone, Copy)]
pub(super) struct InsidePath<'a>(&'a Path);

impl<'a> InsidePath<'a> {
    pub(super) fn new(path: &'a [u8]) -> Option<Self> {
        let plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        path.split(|&byte| byte == b'/')
            .all(plain)
            .then(|| Self(Path::new(OsStr::from_bytes(path))))
    }

    /// For reports, with an ellipsis in place of what no path can hold.
    pub(super) fn shortened(self) -> PathBuf {
        match self.0.as_os_str().as_bytes().split_at_checked(LONGEST_PATH) {
            Some((start, [_, ..])) => OsStr::from_bytes(&[start, b"..."].concat()).into(),
            _ => self.0.into(),
        }
    }

    /// Whether ordinary tools could open it, and it is no part of a `.git` folder, whose config
    /// names commands for git to run.
    pub(super) fn is_safe_to_keep(self) -> bool {
        let usable =
            |name: &OsStr| name.len() <= LONGEST_NAME && !name.eq_ignore_ascii_case(".git");
        self.0.as_os_str().len() <= LONGEST_PATH && self.0.iter().all(usable)
    }
}

pub(super) struct Landing(OwnedFd);

impl Landing {
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        Ok(Self(open(folder, FOLDER, Mode::empty())?))
    }

    pub(super) fn make_folder(&self, path: InsidePath<'_>) -> io::Result<()> {
        self.descend(path.0).map(drop)
    }

    /// Starts a file, which replaces one of that name only when it is complete.
    pub(super) fn start_file<'a>(&self, path: InsidePath<'a>) -> io::Result<PartialFile<'a>> {
        let (parent, name) = path
            .0
            .parent()
            .zip(path.0.file_name())
            .ok_or(Errno::INVAL)?;
        let folder = self.descend(parent)?;
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let temporary = format!(".spacelet-{:x}.part", u64::from_ne_bytes(random));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = openat(&folder, &temporary, flags, Mode::from(0o666))?.into();
        Ok(PartialFile {
            file,
            folder,
            temporary,
            name,
        })
    }

    /// How many folders would have to be made for `path` to have a parent.
    pub(super) fn missing_parents(&self, path: InsidePath<'_>) -> u64 {
        let parents = path
            .0
            .ancestors()
            .skip(1)
            .filter(|parent| *parent != Path::new(""));
        let is_missing =
            |parent: &&Path| statat(&self.0, *parent, AtFlags::SYMLINK_NOFOLLOW).is_err();
        parents.take_while(is_missing).count() as u64
    }

    fn descend(&self, path: &Path) -> io::Result<OwnedFd> {
        path.iter().try_fold(self.0.try_clone()?, |folder, name| {
            match mkdirat(&folder, name, Mode::from(0o777)) {
                Ok(()) | Err(Errno::EXIST) => Ok(openat(
                    &folder,
                    name,
                    FOLDER | OFlags::NOFOLLOW,
                    Mode::empty(),
                )?),
                Err(error) => Err(error.into()),
            }
        })
    }
}

/// Removed when dropped, unless it was finished.
pub(super) struct PartialFile<'a> {
    file: File,
    folder: OwnedFd,
    temporary: String,
    name: &'a OsStr,
}

impl PartialFile<'_> {
    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    pub(super) fn finish(self) -> io::Result<()> {
        Ok(renameat(
            &self.folder,
            &self.temporary,
            &self.folder,
            self.name,
        )?)
    }
}

impl Drop for PartialFile<'_> {
    fn drop(&mut self) {
        let _ = unlinkat(&self.folder, &self.temporary, AtFlags::empty());
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn inside(path: &str) -> InsidePath<'_> {
        InsidePath::new(path.as_bytes()).unwrap()
    }

    fn put(landing: &Landing, path: &str) -> io::Result<()> {
        let mut file = landing.start_file(inside(path))?;
        file.append(b"new")?;
        file.finish()
    }

    #[test]
    fn only_plain_relative_paths_are_inside() {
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
            assert!(InsidePath::new(path.as_bytes()).is_none(), "{path:?}");
        }
        assert_eq!(inside("..a/b..").shortened(), Path::new("..a/b.."));
    }

    #[test]
    fn git_folders_and_overlong_names_are_not_kept() {
        for path in [
            ".git",
            "a/.GIT/config",
            &"n".repeat(256),
            &["n"; 2049].join("/"),
        ] {
            assert!(!inside(path).is_safe_to_keep(), "{path:?}");
        }
        assert!(inside("a/.gitignore").is_safe_to_keep());
    }

    #[test]
    fn links_already_in_the_folder_are_never_followed() {
        let (folder, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let victim = outside.path().join("victim");
        fs::write(&victim, "old").unwrap();
        symlink(outside.path(), folder.path().join("folder-link")).unwrap();
        symlink(&victim, folder.path().join("file-link")).unwrap();
        fs::hard_link(&victim, folder.path().join("hard-link")).unwrap();

        let landing = Landing::create(folder.path()).unwrap();
        assert!(put(&landing, "folder-link/victim").is_err());
        assert!(landing.make_folder(inside("folder-link/sub")).is_err());
        for name in ["file-link", "hard-link"] {
            put(&landing, name).unwrap();
            assert_eq!(fs::read(folder.path().join(name)).unwrap(), b"new");
        }
        assert_eq!(fs::read(victim).unwrap(), b"old");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_unfinished_file_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let landing = Landing::create(folder.path()).unwrap();
        landing
            .start_file(inside("a"))
            .unwrap()
            .append(b"half")
            .unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
