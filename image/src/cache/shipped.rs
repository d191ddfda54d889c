//! Entries that come with a release, so that its first run need not build them.
//!
//! Each is a folder `KIND-HASH` with the entry's files and manifest. They are copied into the
//! cache, since saved sandboxes link to its files and must outlast an upgrade.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::{Cache, Entry, Error, Key, manifest};
use crate::error::Context;
use spacelet_store::checksum;

impl Cache {
    /// Has [`build`](Self::build) look in these folders, in order, before it runs a script.
    #[must_use]
    pub fn with_shipped(self, shipped: Vec<PathBuf>) -> Self {
        Self { shipped, ..self }
    }

    /// The folder in which the entry for `key` is shipped, if it is. Its files are not checked.
    pub fn find_shipped(&self, key: &Key) -> Result<Option<PathBuf>, Error> {
        for folder in &self.shipped {
            // A mistyped folder must not quietly cost a kernel's build.
            fs::read_dir(folder).context("read the shipped files in", folder)?;
            let path = folder.join(key.name());
            if path.try_exists().context("read", &path)? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }
}

impl Entry {
    /// Copies it into `folder`, where [`Cache::with_shipped`] will find it under `key`.
    pub fn ship(&self, key: &Key, folder: &Path) -> Result<(), Error> {
        copy_tree(self.path(), &folder.join(key.name()))
    }
}

/// Fills `out` from the folder `shipped`. It is the copy that is checked.
pub(super) fn take(shipped: &Path, out: &Path, title: &'static str) -> Result<(), Error> {
    copy_tree(shipped, out)?;
    let sound = manifest::verify(out, checksum::matches).context("check", out)?;
    if sound.is_none() {
        let path = shipped.to_owned();
        return Err(Error::DamagedRelease { title, path });
    }
    let manifest = manifest::path(out);
    fs::remove_file(&manifest).context("remove", &manifest)
}

fn copy_tree(from: &Path, to: &Path) -> Result<(), Error> {
    fs::create_dir_all(to).context("create", to)?;
    let children = fs::read_dir(from).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    for child in children.context("read", from)? {
        let (from, to) = (child.path(), to.join(child.file_name()));
        if from.is_dir() {
            copy_tree(&from, &to)?;
        } else {
            fs::File::open(&from).context("read", &from)?;
            fs::copy(&from, &to).context("write", &to)?;
        }
    }
    Ok(())
}
