//! The record of a build's files, by which a damaged entry is recognized.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use spacelet_store::{checksum, sync_folder};

/// The magic, then version 1 as a little-endian `u32`. Unlike an `Envelope` it has no CRC-32, since
/// every field is compared with the files.
const HEADER: &[u8] = b"SPLTCACH\x01\0\0\0";

pub(super) type Checksums = BTreeMap<PathBuf, u32>;

#[derive(Serialize, Deserialize)]
struct Manifest {
    id: String,
    files: Vec<StoredFile>,
    /// One for each file. That of a symbolic link is 0.
    checksums: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
struct StoredFile {
    relative_path: Vec<u8>,
    size: u64,
}

pub(super) fn path(folder: &Path) -> PathBuf {
    folder.join(".manifest")
}

/// [`checksum::matches`] or [`checksum::verify`].
pub(super) type Verifier = fn(&File, u32) -> io::Result<bool>;

/// Syncs all that is in `folder`, and writes its manifest.
pub(super) fn write(folder: &Path, id: &str) -> io::Result<Checksums> {
    let mut manifest = Manifest {
        id: id.to_owned(),
        files: Vec::new(),
        checksums: Vec::new(),
    };
    sync_and_list(folder, Path::new(""), &mut manifest)?;
    let bytes = postcard::to_extend(&manifest, HEADER.to_vec()).map_err(io::Error::other)?;
    // The folder is staged, and other users may read the cache, so a plain write is right.
    fs::write(path(folder), bytes)?;
    File::open(path(folder))?.sync_all()?;
    Ok(manifest.checksums_by_path())
}

fn sync_and_list(folder: &Path, prefix: &Path, manifest: &mut Manifest) -> io::Result<()> {
    for child in fs::read_dir(folder)? {
        let child = child?;
        let relative_path = prefix.join(child.file_name());
        let metadata = child.metadata()?;
        if metadata.is_dir() {
            sync_and_list(&child.path(), &relative_path, manifest)?;
            sync_folder(&child.path())?;
            continue;
        }
        manifest.checksums.push(if metadata.is_file() {
            checksum::seal(&File::open(child.path())?)?
        } else {
            0
        });
        manifest.files.push(StoredFile {
            relative_path: relative_path.as_os_str().as_bytes().to_vec(),
            size: metadata.len(),
        });
    }
    Ok(())
}

/// The id and the checksums of the build in `folder`, if its files match its manifest. A lack of
/// descriptors or memory is an error, since it says nothing about the files.
pub(super) fn verify(folder: &Path, verifier: Verifier) -> io::Result<Option<(String, Checksums)>> {
    read_and_compare(folder, verifier).or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Err(error),
        _ => Ok(None),
    })
}

/// The checksums that the manifest in `folder` lists. The files are not read.
pub(super) fn checksums(folder: &Path) -> Option<Checksums> {
    Some(read(folder).ok()??.checksums_by_path())
}

fn read(folder: &Path) -> io::Result<Option<Manifest>> {
    let bytes = fs::read(path(folder))?;
    let body = bytes.strip_prefix(HEADER).unwrap_or_default();
    Ok(match postcard::take_from_bytes::<Manifest>(body) {
        Ok((manifest, [])) if manifest.files.len() == manifest.checksums.len() => Some(manifest),
        _ => None,
    })
}

fn read_and_compare(folder: &Path, verifier: Verifier) -> io::Result<Option<(String, Checksums)>> {
    let Some(manifest) = read(folder)? else {
        return Ok(None);
    };
    for (file, &sum) in manifest.files.iter().zip(&manifest.checksums) {
        let path = folder.join(file.path());
        let found = fs::symlink_metadata(&path)?;
        if found.len() != file.size || found.is_file() && !verifier(&File::open(path)?, sum)? {
            return Ok(None);
        }
    }
    Ok(Some((manifest.id.clone(), manifest.checksums_by_path())))
}

impl Manifest {
    fn checksums_by_path(&self) -> Checksums {
        let paths = self.files.iter().map(|file| file.path().to_owned());
        paths.zip(self.checksums.iter().copied()).collect()
    }
}

impl StoredFile {
    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.relative_path))
    }
}
