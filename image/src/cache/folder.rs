//! The cache's folder: its locks, its staging area, and deleting what is abandoned or long unused.
//! A failure to clean up never fails a build.
//!
//! A slot is the folder `KIND-HASH`, which holds the build of one key.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use spacelet_store::{FileLock, LockMode, StagedFolder};

use super::key::{Key, kind_of};
use super::manifest;
use crate::error::{Context, Error};

const MARK_USE_EVERY: Duration = Duration::from_secs(60);
const PRUNE_AFTER: Duration = Duration::from_hours(14 * 24);
/// For builds whose lock tells nothing: far longer than any build takes.
const ABANDONED_AFTER: Duration = Duration::from_hours(6);

/// One build in the cache, intact or not.
#[derive(Debug)]
pub struct StoredBuild {
    /// The kind of its key.
    pub kind: String,
    /// Its folder.
    pub path: PathBuf,
}

impl StoredBuild {
    /// When it was built or last reused, to within a minute.
    pub fn last_used(&self) -> Option<SystemTime> {
        manifest::path(&self.path).metadata().ok()?.modified().ok()
    }

    /// Whether it was built for `key`.
    pub fn is_for(&self, key: &Key) -> bool {
        self.path
            .parent()
            .is_some_and(|slot| slot.ends_with(key.name()))
    }
}

/// Its methods take a key by its [name](Key::name).
#[derive(Clone, Debug)]
pub(super) struct CacheFolder(pub(super) PathBuf);

impl CacheFolder {
    pub(super) fn slot(&self, key: &str) -> PathBuf {
        self.0.join(key)
    }

    pub(super) fn log_path(&self, key: &str) -> PathBuf {
        self.0.join(format!("logs/{key}.log"))
    }

    fn locks(&self) -> PathBuf {
        self.0.join("locks")
    }

    fn staging(&self) -> PathBuf {
        self.0.join("staging")
    }

    /// Keeps other builders of `key` waiting. Calls `on_wait` before it blocks. `None` if the file
    /// system has no locks.
    pub(super) fn lock(
        &self,
        key: &str,
        on_wait: impl FnOnce(),
    ) -> Result<Option<FileLock>, Error> {
        for folder in [self.staging(), self.locks()] {
            fs::create_dir_all(&folder).context("create", &folder)?;
        }
        let path = self.locks().join(key);
        let locked = match FileLock::file(&path, LockMode::TryExclusive) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                on_wait();
                FileLock::file(&path, LockMode::Exclusive)
            }
            other => other,
        };
        match locked.as_ref().err().and_then(Errno::from_io_error) {
            Some(Errno::NOLCK | Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL) => Ok(None),
            _ => locked.map(Some).context("lock", &path),
        }
    }

    /// Whether someone holds the lock of `key`, if that can be told.
    fn is_locked(&self, key: &str) -> Option<bool> {
        let path = self.locks().join(key);
        if !path.exists() {
            return None;
        }
        match FileLock::file(&path, LockMode::TryExclusive) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => None,
            locked => Some(locked.is_err()),
        }
    }

    /// Creates the staging folder `KEY.BOOT_ID.RANDOM`. The boot id is there because a lock tells
    /// only of builders on the same kernel.
    pub(super) fn stage(&self, key: &str) -> Result<StagedFolder, Error> {
        let prefix = format!("{key}.{}.", boot_id().unwrap_or_default());
        StagedFolder::new_in(&self.staging(), &prefix)
            .context("create a folder in", &self.staging())
    }

    /// Deletes what killed builds left. `locked` is the key whose lock the caller holds.
    pub(super) fn sweep_staging(&self, locked: Option<&str>) {
        let our_boot = boot_id();
        // Listed before any lock is tried: a folder's builder took the lock before making it.
        for path in children(&self.staging()).collect::<Vec<_>>() {
            let mut parts = file_name(&path).split('.');
            let key = parts.next().unwrap_or_default();
            let is_in_use = match key {
                "trash" => Some(false),
                _ if parts.next() != our_boot.as_deref() => None,
                _ if Some(key) == locked => Some(false),
                _ => self.is_locked(key),
            };
            if !is_in_use.unwrap_or_else(|| !is_older(&path, ABANDONED_AFTER)) {
                let _ = self.remove(&path);
            }
        }
    }

    pub(super) fn builds(&self) -> Vec<StoredBuild> {
        let mut builds = Vec::new();
        for slot in children(&self.0) {
            if let Some(kind) = kind_of(file_name(&slot)) {
                builds.extend(children(&slot).map(|path| StoredBuild {
                    kind: kind.to_owned(),
                    path,
                }));
            }
        }
        builds
    }

    /// Deletes the long unused entries of the same kind as the key `built`.
    pub(super) fn prune(&self, built: &str) {
        for slot in children(&self.0) {
            let key = file_name(&slot);
            if key == built || kind_of(key) != kind_of(built) {
                continue;
            }
            for build in children(&slot) {
                let manifest = manifest::path(&build);
                let dated = if manifest.exists() { &manifest } else { &build };
                if is_older(dated, PRUNE_AFTER) {
                    let _ = self.remove(&build);
                }
            }
            self.remove_slot_if_empty(&slot);
        }
    }

    /// Removes the key's log and lock too, unless a build is under way.
    pub(super) fn remove_slot_if_empty(&self, slot: &Path) {
        let key = file_name(slot);
        if fs::remove_dir(slot).is_ok() && self.is_locked(key) != Some(true) {
            let _ = fs::remove_file(self.log_path(key));
            let _ = fs::remove_file(self.locks().join(key));
        }
    }

    /// Renames `path` away before deleting it, so that nobody finds or publishes half of it.
    pub(super) fn remove(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(self.staging())?;
        let trash = self.staging().join(format!("trash.{}", random_id()?));
        match fs::rename(path, &trash) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            renamed => renamed?,
        }
        let _ = fs::remove_dir_all(&trash).or_else(|_| fs::remove_file(&trash));
        Ok(())
    }
}

/// Postpones the pruning of a build. Its manifest's modification time is the time of its last use.
pub(super) fn mark_used(build: &Path) {
    let manifest = manifest::path(build);
    if is_older(&manifest, MARK_USE_EVERY) {
        let _ = File::open(manifest).and_then(|file| file.set_modified(SystemTime::now()));
    }
}

/// What a folder holds; nothing if it cannot be read.
pub(super) fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let listing = fs::read_dir(folder).into_iter().flatten();
    listing.map_while(Result::ok).map(|child| child.path())
}

pub(super) fn random_id() -> io::Result<String> {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

fn is_older(path: &Path, age: Duration) -> bool {
    let modified = path.symlink_metadata().and_then(|file| file.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed > age))
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

fn boot_id() -> Option<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned())
}
