//! A finished build.

use std::io;
use std::path::{Path, PathBuf};

use super::key::Key;
use super::manifest::{self, Checksums, Verifier};
use super::shipped;
use crate::error::Error;

/// One finished build. Its files never change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub(super) path: PathBuf,
    pub(super) id: String,
    pub(super) checksums: Checksums,
}

impl Entry {
    /// The folder that holds the built files.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Tells this build from every other, even of the same key.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The [checksum](spacelet_store::checksum) of its file `name`.
    pub fn checksum(&self, name: &str) -> Option<u32> {
        self.checksums.get(Path::new(name)).copied()
    }

    /// Copies it into `folder`, where a cache that is given that folder of shipped entries will
    /// find it under `key`.
    pub fn ship(&self, key: &Key, folder: &Path) -> Result<(), Error> {
        shipped::copy_tree(&self.path, &folder.join(key.name()))
    }

    /// `None` if the build in the folder `path` is damaged.
    pub(super) fn open(path: PathBuf, verifier: Verifier) -> io::Result<Option<Self>> {
        Ok(match manifest::verify(&path, verifier)? {
            Some((id, checksums)) if path.ends_with(&id) => Some(Self {
                path,
                id,
                checksums,
            }),
            _ => None,
        })
    }
}
