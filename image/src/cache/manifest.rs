//! The record of a build's files, by which a damaged entry is recognized.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::sync;

/// The magic, then version 1 as a little-endian `u32`.
const HEADER: &[u8] = b"SPLTCACH\x01\0\0\0";

#[derive(Serialize, Deserialize)]
struct Manifest {
    id: String,
    files: Vec<StoredFile>,
}

#[derive(Serialize, Deserialize)]
struct StoredFile {
    relative_path: Vec<u8>,
    size: u64,
}

pub(super) fn path(dir: &Path) -> PathBuf {
    dir.join(".manifest")
}

/// Syncs all that is in `dir`, and records it.
pub(super) fn seal(dir: &Path, id: &str) -> io::Result<()> {
    let mut manifest = Manifest {
        id: id.to_owned(),
        files: Vec::new(),
    };
    sync_and_list(dir, Path::new(""), &mut manifest.files)?;
    let bytes = postcard::to_extend(&manifest, HEADER.to_vec()).map_err(io::Error::other)?;
    let mut file = File::create_new(path(dir))?;
    file.write_all(&bytes)?;
    file.sync_all()?;
    sync(dir)
}

fn sync_and_list(dir: &Path, prefix: &Path, files: &mut Vec<StoredFile>) -> io::Result<()> {
    for child in fs::read_dir(dir)? {
        let child = child?;
        let relative_path = prefix.join(child.file_name());
        let metadata = child.metadata()?;
        if metadata.is_dir() {
            sync_and_list(&child.path(), &relative_path, files)?;
        } else {
            files.push(StoredFile {
                relative_path: relative_path.as_os_str().as_bytes().to_vec(),
                size: metadata.len(),
            });
        }
        if metadata.is_dir() || metadata.is_file() {
            sync(&child.path())?;
        }
    }
    Ok(())
}

/// The id of the build in `dir`, if its files match its manifest.
pub(super) fn verify(dir: &Path) -> Option<String> {
    let bytes = fs::read(path(dir)).ok()?;
    let manifest: Manifest = postcard::from_bytes(bytes.strip_prefix(HEADER)?).ok()?;
    let is_whole = |file: &StoredFile| {
        let path = dir.join(OsStr::from_bytes(&file.relative_path));
        fs::symlink_metadata(path).is_ok_and(|found| found.len() == file.size)
    };
    manifest.files.iter().all(is_whole).then_some(manifest.id)
}
