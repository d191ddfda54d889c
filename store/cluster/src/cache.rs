//! This machine's copies of uploaded files, by id. Every call blocks.
//!
//! A save or a template that is in use has its own links to them, so any may be deleted at any time.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use rustix::fs::{AtFlags, CWD, linkat};
use spacelet_store::{checksum, create_private_folder};
use tempfile::NamedTempFile;

const DRAFT_PREFIX: &str = ".draft-";

pub(crate) struct Cache {
    folder: PathBuf,
    /// Not in the files' times, since a change of those makes the next check read the file.
    used_at: Mutex<HashMap<String, Instant>>,
}

impl Cache {
    pub(crate) fn open(folder: PathBuf) -> io::Result<Self> {
        create_private_folder(&folder)?;
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            if entry
                .file_name()
                .to_string_lossy()
                .starts_with(DRAFT_PREFIX)
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self {
            folder,
            used_at: Mutex::default(),
        })
    }

    /// `None` if it is missing or damaged.
    pub(crate) fn get(&self, id: &str, sum: u32) -> io::Result<Option<File>> {
        let file = match File::open(self.folder.join(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        self.mark_used(id);
        Ok(checksum::verify(&file, sum)?.then_some(file))
    }

    /// Links to a file that is on this disk already. A failure only costs a download.
    pub(crate) fn keep(&self, id: &str, file: &File) {
        self.mark_used(id);
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        _ = linkat(
            CWD,
            path,
            CWD,
            self.folder.join(id),
            AtFlags::SYMLINK_FOLLOW,
        );
    }

    pub(crate) fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(DRAFT_PREFIX, &self.folder)
    }

    /// Keeps a complete draft, whose contents are known to have the checksum `sum`.
    pub(crate) fn add(&self, id: &str, draft: NamedTempFile, sum: u32) -> io::Result<File> {
        draft.as_file().sync_all()?;
        self.mark_used(id);
        let path = self.folder.join(id);
        draft.persist(&path)?;
        let file = File::open(path)?;
        checksum::record(&file, sum);
        Ok(file)
    }

    /// Deletes the least recently used files beyond `max_bytes`. Returns whether it deleted any.
    pub(crate) fn trim(&self, max_bytes: u64) -> io::Result<bool> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let id = entry.file_name().to_string_lossy().into_owned();
            if let (false, Ok(metadata)) = (id.starts_with(DRAFT_PREFIX), entry.metadata()) {
                let used_at = self.used_at().get(&id).copied();
                files.push((used_at, metadata.ctime(), metadata.blocks() * 512, id));
            }
        }
        files.sort_unstable();
        let mut total = 0;
        for (_, _, bytes, id) in files.into_iter().rev() {
            total += bytes;
            if total > max_bytes {
                fs::remove_file(self.folder.join(&id))?;
                self.used_at().remove(&id);
            }
        }
        Ok(total > max_bytes)
    }

    fn mark_used(&self, id: &str) {
        self.used_at().insert(id.into(), Instant::now());
    }

    fn used_at(&self) -> std::sync::MutexGuard<'_, HashMap<String, Instant>> {
        self.used_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_least_recently_used_files_go_and_a_damaged_one_is_not_found() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path().into()).unwrap();
        let mut sum = 0;
        for id in ["a", "b", "c"] {
            let mut draft = cache.draft().unwrap();
            draft.write_all(&[1; 64 << 10]).unwrap();
            sum = checksum::compute(draft.as_file()).unwrap();
            cache.add(id, draft, sum).unwrap();
        }
        let has = |id| cache.get(id, sum).unwrap().is_some();
        assert!(has("a"));
        assert!(cache.trim(160 << 10).unwrap());
        assert_eq!(["a", "b", "c"].map(has), [true, false, true]);
        assert!(!cache.trim(160 << 10).unwrap());
        fs::write(folder.path().join("a"), "other").unwrap();
        assert!(!has("a"));
    }
}
