//! The record of a build's files, by which a damaged entry is recognized.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::sync;
use spacelet_store::checksum;

/// The magic, then version 1 as a little-endian `u32`.
const HEADER: &[u8] = b"SPLTCACH\x01\0\0\0";

pub(super) type Checksums = BTreeMap<PathBuf, u32>;

#[derive(Serialize, Deserialize)]
struct Manifest {
    id: String,
    files: Vec<StoredFile>,
    /// One for each file.
    checksums: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
struct StoredFile {
    relative_path: Vec<u8>,
    size: u64,
}

pub(super) fn path(dir: &Path) -> PathBuf {
    dir.join(".manifest")
}

/// [`checksum::matches`] or [`checksum::verify`].
pub(super) type Check = fn(&File, u32) -> io::Result<bool>;

/// Syncs all that is in `dir`, and records it.
pub(super) fn seal(dir: &Path, id: &str) -> io::Result<Checksums> {
    let mut manifest = Manifest {
        id: id.to_owned(),
        files: Vec::new(),
        checksums: Vec::new(),
    };
    sync_and_list(dir, Path::new(""), &mut manifest)?;
    let bytes = postcard::to_extend(&manifest, HEADER.to_vec()).map_err(io::Error::other)?;
    let mut file = File::create_new(path(dir))?;
    file.write_all(&bytes)?;
    file.sync_all()?;
    sync(dir).map(|()| manifest.by_path())
}

fn sync_and_list(dir: &Path, prefix: &Path, manifest: &mut Manifest) -> io::Result<()> {
    for child in fs::read_dir(dir)? {
        let child = child?;
        let relative_path = prefix.join(child.file_name());
        let metadata = child.metadata()?;
        if metadata.is_dir() {
            sync_and_list(&child.path(), &relative_path, manifest)?;
            sync(&child.path())?;
            continue;
        }
        let mut sum = 0;
        if metadata.is_file() {
            sync(&child.path())?;
            let file = File::open(child.path())?;
            sum = checksum::compute(&file)?;
            checksum::stamp(&file, sum);
        }
        manifest.checksums.push(sum);
        manifest.files.push(StoredFile {
            relative_path: relative_path.as_os_str().as_bytes().to_vec(),
            size: metadata.len(),
        });
    }
    Ok(())
}

/// The id and the checksums of the build in `dir`, if its files match its manifest. An error, such
/// as a lack of descriptors, says nothing of that.
pub(super) fn verify(dir: &Path, check: Check) -> io::Result<Option<(String, Checksums)>> {
    let inspect = || {
        let bytes = fs::read(path(dir))?;
        let decoded = bytes
            .strip_prefix(HEADER)
            .map(postcard::take_from_bytes::<Manifest>);
        let Some(Ok((manifest, []))) = decoded else {
            return Ok(None);
        };
        for (file, &sum) in manifest.files.iter().zip(&manifest.checksums) {
            let path = dir.join(file.path());
            let found = fs::symlink_metadata(&path)?;
            if found.len() != file.size || found.is_file() && !check(&File::open(path)?, sum)? {
                return Ok(None);
            }
        }
        let is_whole = manifest.files.len() == manifest.checksums.len();
        io::Result::Ok(is_whole.then(|| (manifest.id.clone(), manifest.by_path())))
    };
    inspect().or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Err(error),
        _ => Ok(None),
    })
}

impl Manifest {
    fn by_path(&self) -> Checksums {
        let paths = self.files.iter().map(|file| file.path().to_owned());
        paths.zip(self.checksums.iter().copied()).collect()
    }
}

impl StoredFile {
    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.relative_path))
    }
}
