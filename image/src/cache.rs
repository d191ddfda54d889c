//! A cache of built files, keyed by content.
//!
//! ```text
//! KIND-HASH/ID/    an entry: the files of one build, and their manifest
//! staging/         builds under way, and folders being deleted
//! locks/, logs/    a file for each key
//! ```
//!
//! Locks only save work, because they do not reach every process that shares the folder. Two
//! renames keep it right. A build is published by renaming a folder that holds `ID/` onto
//! `KIND-HASH`, which fails unless that is absent or empty. A build is withdrawn by renaming its
//! `ID/` away, which cannot hit another build.

mod cleanup;
mod key;
mod lock;
mod manifest;
mod recipe;
mod script;
mod shipped;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::Context;
pub use crate::error::Error;
pub use crate::packages::describe_missing;
pub use crate::tool::Tool;
pub use cleanup::Stock;
pub use key::Key;
use lock::Lock;
use manifest::{Check, Checksums};
pub use recipe::Recipe;
use spacelet_store::checksum;

/// What a slow build is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Another process or thread is building the same thing; this one waits for it.
    Waiting,
    /// A build began.
    Started {
        /// What is being built, such as "the guest kernel".
        title: String,
    },
    /// The build began a step, or advanced in one.
    Step {
        /// The step, such as "compiling".
        name: String,
        /// How many parts are done and how many there are, where the step can tell.
        count: Option<(u64, u64)>,
    },
    /// A template's step printed a line, or the build has a remark to make.
    Output {
        /// With control characters escaped.
        line: String,
    },
    /// The build succeeded.
    Finished,
}

/// One finished build. Its files never change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    path: PathBuf,
    id: String,
    checksums: Checksums,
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

    /// The [`checksum`] of its file `name`.
    pub fn checksum(&self, name: &str) -> Option<u32> {
        self.checksums.get(Path::new(name)).copied()
    }

    fn open(path: PathBuf, check: Check) -> io::Result<Option<Self>> {
        let found = manifest::verify(&path, check)?.filter(|(id, _)| path.ends_with(id));
        Ok(found.map(|(id, checksums)| Self {
            path,
            id,
            checksums,
        }))
    }
}

/// A folder of entries, which any number of processes may share.
#[derive(Clone, Debug)]
pub struct Cache {
    dir: PathBuf,
    shipped: Vec<PathBuf>,
}

impl Cache {
    /// Uses the folder `dir`, which the first build creates.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            shipped: Vec::new(),
        }
    }

    /// The entry for `key`, if all its files are as they were built. Changes nothing.
    pub fn find(&self, key: &Key) -> Option<Entry> {
        self.search(key, checksum::matches).ok()?
    }

    /// As [`find`](Self::find), and keeps the entry from being dropped as unused.
    pub fn reuse(&self, key: &Key) -> Option<Entry> {
        self.find(key).inspect(cleanup::mark_used)
    }

    fn search(&self, key: &Key, check: Check) -> Result<Option<Entry>, Error> {
        let slot = self.dir.join(key.name());
        let mut builds = children(&slot).map(|path| Entry::open(path, check));
        builds
            .find_map(Result::transpose)
            .transpose()
            .context("check", &slot)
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
        if let Some(entry) = self.search(key, checksum::verify)? {
            cleanup::mark_used(&entry);
            return Ok(entry);
        }
        let name = key.name();
        create_dir(&self.staging_dir())?;
        create_dir(&self.dir.join("locks"))?;
        let lock_path = self.lock_path(&name);
        let lock =
            Lock::wait(&lock_path, || progress(Progress::Waiting)).context("lock", &lock_path)?;
        if let Some(entry) = self.search(key, checksum::verify)? {
            return Ok(entry);
        }
        self.sweep_staging(lock.as_ref().map(|_| name.as_str()));

        let id = unique_id().context("name a build in", &self.dir)?;
        let staging = self.stage(&name, &id);
        let files = staging.path().join(&id);
        create_dir(&files)?;
        build(&files)?;
        let checksums = manifest::seal(&files, &id).context("store", &files)?;
        let path = self.dir.join(&name).join(&id);
        let entry = self.publish(
            staging.path(),
            key,
            Entry {
                path,
                id,
                checksums,
            },
        )?;
        self.prune(&name);
        Ok(entry)
    }

    /// Deletes a build that proved unusable. A later build of the same key is left alone.
    pub fn discard(&self, entry: &Entry) -> Result<(), Error> {
        self.remove(&entry.path).context("remove", &entry.path)
    }

    /// Makes the staged build the entry for `key`, unless a sound one got there first.
    fn publish(&self, staging: &Path, key: &Key, entry: Entry) -> Result<Entry, Error> {
        let slot = self.dir.join(key.name());
        sync(staging).context("sync", staging)?;
        let mut attempts_left = 4;
        while let Err(error) = fs::rename(staging, &slot) {
            if let Some(winner) = self.find(key) {
                return Ok(winner);
            }
            if attempts_left == 0 {
                return Err(error).context("store", &slot);
            }
            attempts_left -= 1;
            self.clear_damage(&slot).context("replace", &slot)?;
        }
        sync(&self.dir).context("sync", &self.dir)?;
        Ok(entry)
    }

    fn clear_damage(&self, slot: &Path) -> io::Result<()> {
        if slot.symlink_metadata().is_ok_and(|slot| !slot.is_dir()) {
            return fs::remove_file(slot);
        }
        children(slot)
            .filter(|path| matches!(Entry::open(path.clone(), checksum::matches), Ok(None)))
            .try_for_each(|path| self.remove(&path))
    }

    fn staging_dir(&self) -> PathBuf {
        self.dir.join("staging")
    }

    fn lock_path(&self, name: &str) -> PathBuf {
        self.dir.join("locks").join(name)
    }

    fn log_path(&self, name: &str) -> PathBuf {
        self.dir.join("logs").join(format!("{name}.log"))
    }
}

/// What a folder holds; nothing if it cannot be read.
fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let listing = fs::read_dir(dir).into_iter().flatten();
    listing.map_while(Result::ok).map(|child| child.path())
}

fn create_dir(dir: &Path) -> Result<(), Error> {
    fs::create_dir_all(dir).context("create", dir)
}

fn sync(path: &Path) -> io::Result<()> {
    match fs::File::open(path)?.sync_all() {
        // Some shared file systems cannot sync a folder.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

fn unique_id() -> io::Result<String> {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
