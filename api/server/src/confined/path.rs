//! A path below a confined folder.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

const MAX_PATH_BYTES: usize = 4095;

/// A relative path made only of plain names. The empty path is the folder itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConfinedPath(PathBuf);

impl ConfinedPath {
    /// An absolute path starts at the folder too. A path with `..` is refused.
    pub fn new(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let invalid = |cause| Err(io::Error::new(ErrorKind::InvalidInput, cause));
        if path.as_os_str().len() > MAX_PATH_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        if path.as_os_str().as_encoded_bytes().contains(&0) {
            return invalid("the path holds a NUL byte");
        }
        let mut names = PathBuf::new();
        for component in path.components() {
            match component {
                Component::Normal(name) => names.push(name),
                Component::ParentDir => return invalid("the path holds `..`"),
                _ => {}
            }
        }
        Ok(Self(names))
    }

    /// The names, joined by slashes.
    pub fn as_path(&self) -> &Path {
        &self.0
    }

    /// The path of an entry in this folder.
    pub fn join(&self, name: &OsStr) -> io::Result<Self> {
        Self::new(self.0.join(name))
    }

    /// The parent and the last name, unless this is the folder itself.
    pub fn split(&self) -> Option<(Self, &OsStr)> {
        Some((Self(self.0.parent()?.into()), self.0.file_name()?))
    }
}
