//! Deleting what is abandoned or long unused. A failure here never fails a build.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::key::kind_of;
use super::lock::Lock;
use super::{Cache, Entry, Error, Key, children, manifest, unique_id};
use crate::error::Context;

const HOUR: Duration = Duration::from_secs(3600);
const MARK_USE_EVERY: Duration = HOUR.saturating_mul(24);
const PRUNE_AFTER: Duration = HOUR.saturating_mul(14 * 24);
/// For builds whose lock tells nothing: far longer than any build takes.
const ABANDONED_AFTER: Duration = HOUR.saturating_mul(6);

/// A folder that is deleted on drop, unless it was renamed away.
pub(super) struct Staging(PathBuf);

impl Staging {
    pub(super) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        delete(&self.0);
    }
}

/// One build in the cache, whole or not.
#[derive(Debug)]
pub struct Stock {
    /// The kind of its key.
    pub kind: String,
    /// Its folder.
    pub path: PathBuf,
}

impl Stock {
    /// Whether it was built for `key`.
    pub fn is_for(&self, key: &Key) -> bool {
        self.path
            .parent()
            .is_some_and(|slot| slot.ends_with(key.name()))
    }
}

impl Cache {
    /// Every build.
    pub fn inventory(&self) -> Vec<Stock> {
        let builds = |slot: PathBuf| {
            let kind = kind_of(file_name(&slot))?.to_owned();
            Some(children(&slot).map(move |path| Stock {
                kind: kind.clone(),
                path,
            }))
        };
        children(&self.dir).filter_map(builds).flatten().collect()
    }

    /// Deletes these, and what killed builds have left.
    pub fn evict<'a>(&self, stock: impl IntoIterator<Item = &'a Stock>) -> Result<(), Error> {
        for Stock { path, .. } in stock {
            self.remove(path).context("remove", path)?;
            path.parent().inspect(|slot| self.forget_if_empty(slot));
        }
        self.sweep_staging(None);
        Ok(())
    }

    fn forget_if_empty(&self, slot: &Path) {
        let name = file_name(slot);
        if fs::remove_dir(slot).is_ok() && Lock::is_held(&self.lock_path(name)) != Some(true) {
            let _ = fs::remove_file(self.log_path(name));
            let _ = fs::remove_file(self.lock_path(name));
        }
    }

    /// Names a staging folder `KEY.BOOT.ID`. A lock speaks only for builders on the same kernel.
    pub(super) fn stage(&self, name: &str, id: &str) -> Staging {
        let boot = boot_id().unwrap_or_default();
        Staging(self.staging_dir().join(format!("{name}.{boot}.{id}")))
    }

    /// Deletes what killed builds left. `locked` is the key whose lock the caller holds.
    pub(super) fn sweep_staging(&self, locked: Option<&str>) {
        let our_boot = boot_id();
        // Listed before any lock is tried: a folder's builder took the lock before making it.
        for path in children(&self.staging_dir()).collect::<Vec<_>>() {
            let mut parts = file_name(&path).split('.');
            let (name, boot) = (parts.next().unwrap_or_default(), parts.next());
            let is_in_use = match name {
                "trash" => Some(false),
                _ if boot != our_boot.as_deref() => None,
                _ if Some(name) == locked => Some(false),
                _ => Lock::is_held(&self.lock_path(name)),
            };
            if !is_in_use.unwrap_or_else(|| !is_older(&path, ABANDONED_AFTER)) {
                let _ = self.remove(&path);
            }
        }
    }

    /// Deletes long unused entries of the same kind as the key `built`.
    pub(super) fn prune(&self, built: &str) {
        for slot in children(&self.dir) {
            let name = file_name(&slot);
            if name == built || kind_of(name) != kind_of(built) {
                continue;
            }
            for build in children(&slot) {
                let manifest = manifest::path(&build);
                let mark = if manifest.exists() { &manifest } else { &build };
                if is_older(mark, PRUNE_AFTER) {
                    let _ = self.remove(&build);
                }
            }
            self.forget_if_empty(&slot);
        }
    }

    /// Renames `path` away before deleting it, so that nobody finds or publishes half of it.
    pub(super) fn remove(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(self.staging_dir())?;
        let trash = self.staging_dir().join(format!("trash.{}", unique_id()?));
        match fs::rename(path, &trash) {
            Ok(()) => delete(&trash),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Puts off the entry's pruning. The manifest's modification time is the mark.
pub(super) fn mark_used(entry: &Entry) {
    let manifest = manifest::path(entry.path());
    if is_older(&manifest, MARK_USE_EVERY) {
        let _ = File::open(manifest).and_then(|file| file.set_modified(SystemTime::now()));
    }
}

fn delete(path: &Path) {
    let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

fn is_older(path: &Path, age: Duration) -> bool {
    let modified = path.symlink_metadata().and_then(|file| file.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed > age))
}

fn file_name(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str());
    name.unwrap_or_default()
}

fn boot_id() -> Option<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned())
}
