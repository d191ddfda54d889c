//! Entries that come with a release, so that its first run need not build them.
//!
//! Each is a folder `KIND-HASH` with the entry's files and manifest. They are copied into the
//! cache, since saved sandboxes link to its files and must outlast an upgrade.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use spacelet_store::checksum;
use tracing::debug;

use super::key::Key;
use super::manifest;
use crate::error::{Context, Error};

/// The entry for `key` in the first of `folders` that has one.
pub(super) fn find(folders: &[PathBuf], key: &Key) -> Result<Option<PathBuf>, Error> {
    for folder in folders {
        // A mistyped folder must not quietly cost a kernel's build.
        fs::read_dir(folder).context("read the shipped files in", folder)?;
        let path = folder.join(key.name());
        if path.try_exists().context("read", &path)? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// Fills `out` from the folder `shipped`, and verifies the copy.
pub(super) fn copy_and_verify(
    shipped: &Path,
    out: &Path,
    title: &'static str,
) -> Result<(), Error> {
    debug!(?shipped, "copying a shipped entry");
    copy_tree(shipped, out)?;
    let verified = manifest::verify(out, checksum::matches).context("check", out)?;
    if verified.is_none() {
        let path = shipped.to_owned();
        return Err(Error::DamagedRelease { title, path });
    }
    let manifest = manifest::path(out);
    fs::remove_file(&manifest).context("remove", &manifest)
}

pub(super) fn copy_tree(from: &Path, to: &Path) -> Result<(), Error> {
    fs::create_dir_all(to).context("create", to)?;
    let children = fs::read_dir(from).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    for child in children.context("read", from)? {
        let from = child.path();
        let to = to.join(child.file_name());
        if from.is_dir() {
            copy_tree(&from, &to)?;
        } else {
            let source = fs::File::open(&from).and_then(|file| file.metadata());
            let mode = source.context("read", &from)?.permissions().mode();
            fs::copy(&from, &to).context("write", &to)?;
            // A passed check can be recorded only on a file that its owner may write.
            fs::set_permissions(&to, Permissions::from_mode(mode | 0o200)).context("write", &to)?;
        }
    }
    Ok(())
}
