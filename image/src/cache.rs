//! A cache of built files, keyed by content.
//!
//! ```text
//! KIND-HASH/ID/    an entry: the files of one build, and their manifest
//! staging/         builds under way, and folders being deleted
//! locks/, logs/    a file for each key
//! ```
//!
//! Locks only save work, because they do not reach every process that shares the folder. The cache
//! stays consistent through two renames. A build is published by renaming a folder that holds `ID/`
//! onto `KIND-HASH`, which fails unless that is absent or empty. A build is removed by renaming its
//! `ID/` away, which cannot affect another build.

mod entry;
mod folder;
mod key;
mod manifest;
mod recipe;
mod script;
mod shipped;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use spacelet_store::{FileLock, StagedFolder, checksum};
use tracing::{debug, debug_span};

pub use self::entry::Entry;
pub use self::folder::StoredBuild;
use self::folder::{CacheFolder, children, random_id};
pub use self::key::Key;
use self::manifest::Verifier;
pub use self::recipe::Recipe;
use crate::error::Context;
pub use crate::error::Error;
pub use crate::install_hint::describe_missing;
pub use crate::progress::Progress;
pub use crate::tool::Tool;

const MAX_PUBLISH_RETRIES: u32 = 4;

/// A folder of entries, which any number of processes may share.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: CacheFolder,
    shipped: Vec<PathBuf>,
}

impl Cache {
    /// Uses the folder `dir`, which the first build creates.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            folder: CacheFolder(dir.into()),
            shipped: Vec::new(),
        }
    }

    /// Has [`build`](Self::build) look in these folders, in order, before it runs a script.
    #[must_use]
    pub fn with_shipped(self, shipped: Vec<PathBuf>) -> Self {
        Self { shipped, ..self }
    }

    /// The entry for `key`, if all its files are as they were built. Changes nothing.
    pub fn find(&self, key: &Key) -> Option<Entry> {
        self.search(key, checksum::matches).ok()?
    }

    /// As [`find`](Self::find), and keeps the entry from being pruned as unused.
    pub fn reuse(&self, key: &Key) -> Option<Entry> {
        self.try_reuse(key).ok()?
    }

    /// The folder in which the entry for `key` is shipped, if it is. Its files are not checked.
    pub fn find_shipped(&self, key: &Key) -> Result<Option<PathBuf>, Error> {
        shipped::find(&self.shipped, key)
    }

    /// The entry that `recipe` builds. If need be it is copied from the shipped entries, or else
    /// the recipe's script is run. A shipped entry replaces one that differs from it, since a later
    /// release has newer packages under the same key.
    pub fn build(&self, recipe: &Recipe, progress: &dyn Fn(Progress)) -> Result<Entry, Error> {
        let key = recipe.key();
        let entry = self.get_or_build(&key, progress, |out| self.fill(recipe, out, progress))?;
        let shipped = self.find_shipped(&key).ok().flatten();
        match shipped.and_then(|folder| manifest::checksums(&folder)) {
            Some(checksums) if checksums != entry.checksums => self.rebuild(recipe, progress),
            _ => Ok(entry),
        }
    }

    /// As [`build`](Self::build), even if there is an entry. That stays if the build fails.
    pub fn rebuild(&self, recipe: &Recipe, progress: &dyn Fn(Progress)) -> Result<Entry, Error> {
        self.replace(&recipe.key(), |out| self.fill(recipe, out, progress))
    }

    fn fill(&self, recipe: &Recipe, out: &Path, progress: &dyn Fn(Progress)) -> Result<(), Error> {
        let key = recipe.key();
        match self.find_shipped(&key)? {
            Some(folder) => shipped::copy_and_verify(&folder, out, recipe.title),
            None => recipe.run(out, &self.folder.log_path(&key.name()), progress),
        }
    }

    /// The entry for `key`. If it is missing or damaged, `build` fills an empty folder to make it.
    ///
    /// That folder is renamed afterwards, so its files must not record its path. This function
    /// reports only [`Progress::Waiting`]; the rest is for `build` to report.
    pub fn get_or_build<E: From<Error>>(
        &self,
        key: &Key,
        progress: &dyn Fn(Progress),
        build: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<Entry, E> {
        if let Some(entry) = self.try_reuse(key)? {
            return Ok(entry);
        }
        let _span = debug_span!("build", key = key.name()).entered();
        let lock = self
            .folder
            .lock(&key.name(), || progress(Progress::Waiting))?;
        if let Some(entry) = self.try_reuse(key)? {
            return Ok(entry);
        }
        debug!("cache miss");
        self.build_and_publish(key, lock, build)
    }

    /// As [`get_or_build`](Self::get_or_build), even if `key` has an entry. That is deleted once `build`
    /// has succeeded.
    pub fn replace<E: From<Error>>(
        &self,
        key: &Key,
        build: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<Entry, E> {
        let lock = self.folder.lock(&key.name(), || {})?;
        self.build_and_publish(key, lock, |folder| {
            build(folder)?;
            Ok(self.find(key).map_or(Ok(()), |old| self.discard(&old))?)
        })
    }

    fn build_and_publish<E: From<Error>>(
        &self,
        key: &Key,
        lock: Option<FileLock>,
        build: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<Entry, E> {
        let name = key.name();
        self.folder.sweep_staging(lock.as_ref().and(Some(&name)));

        let id = random_id().context("name a build in", &self.folder.0)?;
        let staged = self.folder.stage(&name)?;
        let files = staged.path().join(&id);
        fs::create_dir(&files).context("create", &files)?;
        build(&files)?;
        let entry = Entry {
            checksums: manifest::write(&files, &id).context("store", &files)?,
            path: self.folder.slot(&name).join(&id),
            id,
        };
        let entry = self.publish(&staged, key, entry)?;
        debug!(id = entry.id, "built");
        self.folder.prune(&name);
        Ok(entry)
    }

    /// Deletes a build that proved unusable. A later build of the same key is left alone.
    pub fn discard(&self, entry: &Entry) -> Result<(), Error> {
        debug!(path = ?entry.path, "discarding a cache entry");
        self.folder
            .remove(&entry.path)
            .context("remove", &entry.path)
    }

    /// Every build.
    pub fn inventory(&self) -> Vec<StoredBuild> {
        self.folder.builds()
    }

    /// Deletes these builds, and what killed builds have left.
    pub fn evict<'a>(
        &self,
        builds: impl IntoIterator<Item = &'a StoredBuild>,
    ) -> Result<(), Error> {
        for StoredBuild { path, .. } in builds {
            self.folder.remove(path).context("remove", path)?;
            if let Some(slot) = path.parent() {
                self.folder.remove_slot_if_empty(slot);
            }
        }
        self.folder.sweep_staging(None);
        Ok(())
    }

    fn try_reuse(&self, key: &Key) -> Result<Option<Entry>, Error> {
        let found = self.search(key, checksum::verify)?;
        if let Some(entry) = &found {
            debug!(key = key.name(), id = entry.id, "cache hit");
            folder::mark_used(&entry.path);
        }
        Ok(found)
    }

    fn search(&self, key: &Key, verifier: Verifier) -> Result<Option<Entry>, Error> {
        let slot = self.folder.slot(&key.name());
        for path in children(&slot) {
            if let Some(entry) = Entry::open(path, verifier).context("check", &slot)? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Makes the staged build the entry for `key`, unless an intact build got there first.
    fn publish(&self, staged: &StagedFolder, key: &Key, entry: Entry) -> Result<Entry, Error> {
        let slot = self.folder.slot(&key.name());
        let mut retries = 0;
        while let Err(error) = staged.publish(&slot) {
            if let Some(winner) = self.find(key) {
                return Ok(winner);
            }
            if retries == MAX_PUBLISH_RETRIES {
                return Err(error).context("store", &slot);
            }
            retries += 1;
            self.remove_damaged(&slot).context("replace", &slot)?;
        }
        Ok(entry)
    }

    fn remove_damaged(&self, slot: &Path) -> io::Result<()> {
        if slot.symlink_metadata().is_ok_and(|slot| !slot.is_dir()) {
            return fs::remove_file(slot);
        }
        children(slot)
            .filter(|path| matches!(Entry::open(path.clone(), checksum::matches), Ok(None)))
            .try_for_each(|path| self.folder.remove(&path))
    }
}
