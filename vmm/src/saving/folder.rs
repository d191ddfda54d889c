//! The folder of one saved sandbox. Its parts are put in place first, so renaming the manifest
//! is the one step from the last good state to the next.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, linkat};
use spacelet_error::SnapshotProblem;
use spacelet_machine::memory::sparse;
use spacelet_store::checksum;

use super::Part;
use super::manifest::{self, Manifest};
use super::part::{TEMPLATE_ROLES, role};
use super::room::claim_room;

const UNFINISHED: &str = "unfinished.part";
/// Holds a further link to each of the store's parts, by which a save finds it.
const SHARED: &str = ".parts";
/// Far longer than a save takes, for file systems on which a lock tells nothing.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Locked for as long as it is held.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    handle: File,
}

impl Folder {
    pub(super) fn for_reading(path: PathBuf) -> io::Result<Self> {
        Self::lock(path, File::lock_shared)
    }

    pub(super) fn for_changing(path: PathBuf) -> io::Result<Self> {
        Self::lock(path, File::lock)
    }

    /// Makes it if need be.
    pub(super) fn for_saving(path: PathBuf) -> io::Result<Self> {
        loop {
            create_private(&path)?;
            match Self::for_changing(path.clone()) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => return result,
            }
        }
    }

    fn lock(path: PathBuf, lock: fn(&File) -> io::Result<()>) -> io::Result<Self> {
        loop {
            let handle = File::open(&path)?;
            match lock(&handle) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            // It may have been removed, and made again, during the wait.
            if handle.metadata()?.ino() == path.metadata()?.ino() {
                return Ok(Self { path, handle });
            }
        }
    }

    /// Whether it succeeds or not, only what the manifest then names is left.
    pub(super) fn save<'a>(
        &self,
        manifest: &Manifest,
        mut parts: impl Iterator<Item = &'a Part>,
    ) -> io::Result<()> {
        self.sweep();
        let mut publish = || {
            parts.try_for_each(|part| self.place(part))?;
            self.handle.sync_all()?;
            self.write(manifest::FILE, |mut file| {
                file.write_all(&manifest.encode()?)
            })?;
            self.handle.sync_all()?;
            File::open(self.store())?.sync_all()
        };
        let published = publish();
        self.sweep();
        published
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(manifest::FILE))?;
        self.handle.sync_all()?;
        self.sweep();
        Ok(())
    }

    /// Deletes what belongs to no saved sandbox in `store`.
    pub(super) fn sweep_store(store: &Path) {
        let others = names(store).filter(|name| name != SHARED);
        others.for_each(|name| Self::sweep_if_abandoned(store.join(name)));
        let parts = names(&store.join(SHARED)).filter(|name| role(name).is_some());
        parts.for_each(|name| unshare_if_unused(store, &name));
    }

    /// Deletes what a first save left behind when it was killed, once that is long ago.
    fn sweep_if_abandoned(path: PathBuf) {
        let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
        let holds_parts = || names(&path).any(|name| role(&name).is_some());
        if !path.join(manifest::FILE).exists()
            && age() > Some(ABANDONED_AFTER)
            && holds_parts()
            && let Ok(folder) = Self::lock(path, |handle| Ok(handle.try_lock()?))
        {
            folder.sweep();
        }
    }

    fn store(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn shared(&self, name: &str) -> PathBuf {
        self.store().join(SHARED).join(name)
    }

    /// Opens a part by the name that lasts longest. Over 9p, removing the name by which a file is
    /// open makes its other names fail too.
    pub(super) fn open(&self, name: &str) -> io::Result<File> {
        let (own, shared) = (self.path.join(name), self.shared(name));
        let inode = own.metadata()?.ino();
        let is_same = shared.metadata().is_ok_and(|file| file.ino() == inode);
        File::open(if is_same { shared } else { own })
    }

    /// Shares the part's blocks with the cache or with another saved sandbox, if it can.
    fn place(&self, part: &Part) -> io::Result<()> {
        let (target, shared) = (self.path.join(&part.name), self.shared(&part.name));
        let (length, sum) = (part.file.metadata()?.len(), part.checksum()?);
        let holds_it = |path: &Path| match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            opened => match is_whole(&opened?, length, sum)? {
                true => Ok(true),
                // The name is needed for a good one. The last good state keeps its own till then.
                false if path == shared => fs::remove_file(path).map(|()| false),
                false => Ok(false),
            },
        };
        if holds_it(&target)? || holds_it(&shared)? && fs::hard_link(&shared, &target).is_ok() {
            return Ok(());
        }
        if part.is_settled && !is_whole(&part.file, length, sum)? {
            let harm = SnapshotProblem::Damaged(part.name.clone());
            return Err(io::Error::other(format!("what it started from {harm}")));
        }
        let source = format!("/proc/self/fd/{}", part.file.as_raw_fd());
        if !part.is_settled || linkat(CWD, source, CWD, &target, AtFlags::SYMLINK_FOLLOW).is_err() {
            let _room = claim_room(&self.path, part.file.metadata()?.blocks() * 512)?;
            let file = self.write(&part.name, |file| {
                file.set_len(length)?;
                sparse::copy(&part.file, checksum::ranges_with_data(&part.file)?, file)
            })?;
            checksum::stamp(&file, sum);
        }
        // Without it the part is only not shared.
        let _ =
            create_private(&self.store().join(SHARED)).and_then(|()| fs::hard_link(target, shared));
        Ok(())
    }

    /// Gives the file its name only once it is whole and on disk.
    fn write(&self, name: &str, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
        let unfinished = self.path.join(UNFINISHED);
        let mut options = File::options();
        let file = (options.write(true).create_new(true).mode(0o600)).open(&unfinished)?;
        fill(&file)?;
        file.sync_all()?;
        fs::rename(unfinished, self.path.join(name)).map(|()| file)
    }

    /// Deletes the parts that the manifest doesn't name.
    fn sweep(&self) {
        let _ = fs::remove_file(self.path.join(UNFINISHED));
        let manifest = match fs::read(self.path.join(manifest::FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => match read.map(|bytes| Manifest::decode(&bytes)) {
                Ok(Ok(manifest)) => Some(manifest),
                // A later release may know what it names.
                _ => return,
            },
        };
        let is_named =
            |name: &str| (manifest.iter().flat_map(Manifest::parts)).any(|it| it.name == name);
        for name in names(&self.path).filter(|name| role(name).is_some() && !is_named(name)) {
            let _ = fs::remove_file(self.path.join(&name));
            // Over 9p, removing the name by which the cache's file is open would harm the cache.
            let is_in_cache = role(&name).is_some_and(|it| TEMPLATE_ROLES.contains(&it))
                && self
                    .shared(&name)
                    .metadata()
                    .is_ok_and(|file| file.nlink() > 1);
            if !is_in_cache {
                unshare_if_unused(self.store(), &name);
            }
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // It fails unless the folder is empty.
        let _ = fs::remove_dir(&self.path);
    }
}

pub(super) fn is_whole(file: &File, length: u64, sum: u32) -> io::Result<bool> {
    Ok(file.metadata()?.len() == length && checksum::verify(file, sum)?)
}

/// Saved memory holds whatever the guest knew.
pub(crate) fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Its count of links can't tell, since another store may have some.
fn unshare_if_unused(store: &Path, part: &str) {
    let mut folders = names(store).filter(|name| name != SHARED);
    if !folders.any(|name| store.join(name).join(part).exists()) {
        let _ = fs::remove_file(store.join(SHARED).join(part));
    }
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
