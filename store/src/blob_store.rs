//! Named sets of blobs, each with a manifest.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, linkat};
use tracing::debug;

use crate::atomic::{create_private_folder, sync_folder, write_and_rename};
use crate::blob::{Blob, BlobInfo};
use crate::free_space::Reservation;
use crate::layout::Layout;
use crate::lock::{FileLock, LockMode};
use crate::{checksum, sparse};

/// The name of the manifest in an entry's folder.
pub const MANIFEST: &str = "manifest";
/// Far longer than a `put` takes, for file systems on which a lock tells nothing.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Entries by name, each a manifest and the blobs that it names. Any number of processes may use
/// one store. The caller checks that a name is safe as a file's name, and starts with no dot.
///
/// An entry is a folder. Its blobs are put in place first, so renaming the manifest is the one
/// step from the last good state to the next. Only the owner can read what is stored. A missing
/// entry is [`ErrorKind::NotFound`].
#[derive(Clone, Debug)]
pub struct BlobStore {
    root: PathBuf,
    layout: Layout,
}

/// An entry of a [`BlobStore`], which is locked until this is dropped.
#[derive(Debug)]
pub struct Entry {
    store: BlobStore,
    folder: PathBuf,
    _lock: FileLock,
}

impl BlobStore {
    /// The store in the folder `root`, which the first [`put`](Self::put) creates if need be.
    pub fn new(root: impl Into<PathBuf>, layout: Layout) -> Self {
        Self {
            root: root.into(),
            layout,
        }
    }

    /// The store's folder, for messages and for measuring its files. An entry is `NAME/` in it.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The names of its entries, sorted. There are none if its folder does not exist.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut names = match list(&self.root) {
            Err(error) if is_absent(&error) => Vec::new(),
            listed => listed?,
        };
        names.retain(|name| self.contains(name));
        names.sort();
        Ok(names)
    }

    /// Whether it has an entry of this name, even a damaged one.
    pub fn contains(&self, name: &str) -> bool {
        self.root.join(name).join(MANIFEST).exists()
    }

    /// The manifest of the entry `name`. This takes no lock.
    pub fn manifest(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.root.join(name).join(MANIFEST))
    }

    /// Opens a blob of the entry `name` and verifies it. `None` if it is damaged. This takes no
    /// lock, so the blob may have been replaced since the manifest was read.
    pub fn open_unlocked(&self, name: &str, blob: &str, sum: u32) -> io::Result<Option<File>> {
        let file = File::open(self.root.join(name).join(blob))?;
        Ok(checksum::verify(&file, sum)?.then_some(file))
    }

    /// Keeps the entry `name` from changing, so that its manifest and its blobs can be read.
    pub fn read(&self, name: &str) -> io::Result<Entry> {
        self.lock(name, LockMode::Shared)
    }

    /// The manifest of the entry `name`, and the blobs that it names. They are not verified.
    pub fn open_all(&self, name: &str) -> io::Result<(Vec<u8>, Vec<Blob>)> {
        let entry = self.read(name)?;
        let manifest = entry.manifest()?;
        let names = (self.layout.files_in_use)(&manifest)
            .ok_or_else(|| io::Error::other(format!("the manifest of {name:?} can't be read")))?;
        let mut blobs = Vec::new();
        for name in names {
            // An attachment need not exist, and a blob that is missing shows when it is used.
            let file = match entry.longest_lived_link(&name).and_then(File::open) {
                Err(error) if is_absent(&error) => continue,
                opened => opened?,
            };
            let sum = checksum::recorded(&file)?;
            blobs.push(Blob::durable(name, file, sum));
        }
        Ok((manifest, blobs))
    }

    /// Creates or replaces the entry `name`, durably, or else changes nothing.
    pub fn put<'a>(
        &self,
        name: &str,
        manifest: &[u8],
        blobs: impl IntoIterator<Item = &'a Blob>,
    ) -> io::Result<()> {
        let entry = loop {
            create_private_folder(&self.root.join(name))?;
            match self.lock(name, LockMode::Exclusive) {
                // Whoever held the lock has removed the empty folder.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                locked => break locked?,
            }
        };
        entry.remove_leftovers();
        let replaced = entry.replace(manifest, blobs);
        entry.remove_leftovers();
        replaced
    }

    /// Deletes the entry `name`. Blobs that are open stay readable.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        let entry = self.lock(name, LockMode::Exclusive)?;
        fs::remove_file(entry.folder.join(MANIFEST))?;
        sync_folder(&entry.folder)?;
        entry.remove_leftovers();
        Ok(())
    }

    /// The contents of the small file `file` of the entry `name`, unless it is missing or empty.
    pub fn attachment(&self, name: &str, file: &str) -> Option<String> {
        let text = fs::read_to_string(self.root.join(name).join(file));
        text.ok().filter(|text| !text.is_empty())
    }

    /// Gives the entry `name` a small file, unless it has that file already, and returns what the
    /// file then holds. An attachment outlasts [`put`](Self::put), and is removed with the entry.
    pub fn attach(&self, name: &str, file: &str, text: String) -> io::Result<String> {
        let entry = self.lock(name, LockMode::Exclusive)?;
        entry.manifest()?;
        if let Some(existing) = self.attachment(name, file) {
            return Ok(existing);
        }
        entry.remove_leftovers();
        entry.write(file, |mut draft| draft.write_all(text.as_bytes()))?;
        sync_folder(&entry.folder)?;
        Ok(text)
    }

    /// Deletes all that killed calls have left, waiting for the calls that are under way.
    pub fn remove_leftovers(&self) -> io::Result<()> {
        for name in self.entry_folders() {
            match self.lock(&name, LockMode::Exclusive) {
                // Such as `lost+found`, or another user's entry.
                Err(error) if is_absent(&error) || error.kind() == ErrorKind::PermissionDenied => {}
                locked => locked?.remove_leftovers(),
            }
        }
        Ok(())
    }

    /// Deletes what an entry's first `put` left when it was killed over a day ago, and the shared
    /// links that no entry needs. This never waits.
    pub fn sweep_abandoned(&self) {
        let is_ours = |file: &String| (self.layout.is_ours)(file);
        for name in self.entry_folders() {
            let folder = self.root.join(&name);
            let age = || folder.metadata().ok()?.modified().ok()?.elapsed().ok();
            if !self.contains(&name)
                && age() > Some(ABANDONED_AFTER)
                && list(&folder).unwrap_or_default().iter().any(is_ours)
                && let Ok(entry) = self.lock(&name, LockMode::TryExclusive)
            {
                entry.remove_leftovers();
            }
        }
        let shared = self.shared_folder().and_then(|folder| list(&folder).ok());
        for blob in shared.into_iter().flatten().filter(is_ours) {
            self.unshare_if_unused(&blob);
        }
    }

    fn lock(&self, name: &str, mode: LockMode) -> io::Result<Entry> {
        let folder = self.root.join(name);
        Ok(Entry {
            _lock: FileLock::folder(&folder, mode)?,
            store: self.clone(),
            folder,
        })
    }

    /// The names of the folders of entries, complete or not.
    fn entry_folders(&self) -> impl Iterator<Item = String> {
        let names = list(&self.root).unwrap_or_default().into_iter();
        names.filter(|name| !name.starts_with('.') && self.root.join(name).is_dir())
    }

    fn shared_folder(&self) -> Option<PathBuf> {
        Some(self.root.join(self.layout.sharing?.folder))
    }

    fn shared_link(&self, blob: &str) -> Option<PathBuf> {
        Some(self.shared_folder()?.join(blob))
    }

    /// Looks in every entry. The count of links can't tell, since another store may have some.
    fn unshare_if_unused(&self, blob: &str) {
        let has_blob = |name: String| self.root.join(name).join(blob).exists();
        if let Some(link) = self.shared_link(blob)
            && !self.entry_folders().any(has_blob)
        {
            let _ = fs::remove_file(link);
        }
    }

    /// Whether the blob's shared link is a further name of a file outside the store.
    fn is_borrowed(&self, blob: &str) -> bool {
        self.layout.sharing.is_some_and(|sharing| {
            let link = self.root.join(sharing.folder).join(blob);
            (sharing.is_borrowed)(blob) && link.metadata().is_ok_and(|file| file.nlink() > 1)
        })
    }
}

impl Entry {
    /// Its manifest.
    pub fn manifest(&self) -> io::Result<Vec<u8>> {
        fs::read(self.folder.join(MANIFEST))
    }

    /// Opens a blob and verifies it. `None` if it is missing or damaged.
    pub fn open(&self, info: &BlobInfo) -> io::Result<Option<Blob>> {
        match self.longest_lived_link(&info.name).and_then(File::open) {
            Ok(file) if info.verify(&file)? => Ok(Some(Blob::durable(
                info.name.clone(),
                file,
                Some(info.checksum),
            ))),
            Err(error) if !is_absent(&error) => Err(error),
            _ => Ok(None),
        }
    }

    /// Over 9p, removing the name by which a file is open makes its other names fail too.
    fn longest_lived_link(&self, blob: &str) -> io::Result<PathBuf> {
        let own = self.folder.join(blob);
        let inode = own.metadata()?.ino();
        let is_same_file = |link: &PathBuf| link.metadata().is_ok_and(|file| file.ino() == inode);
        Ok(self
            .store
            .shared_link(blob)
            .filter(is_same_file)
            .unwrap_or(own))
    }

    fn replace<'a>(
        &self,
        manifest: &[u8],
        blobs: impl IntoIterator<Item = &'a Blob>,
    ) -> io::Result<()> {
        for blob in blobs {
            self.add(blob)?;
        }
        sync_folder(&self.folder)?;
        self.write(MANIFEST, |mut draft| draft.write_all(manifest))?;
        sync_folder(&self.folder)?;
        sync_folder(&self.store.root)
    }

    /// Links to another entry's file for the blob, or else to the blob's own, or else copies it.
    fn add(&self, blob: &Blob) -> io::Result<()> {
        let info = blob.info()?;
        let target = self.folder.join(&info.name);
        let holds_blob = |path: &Path| match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            opened => info.verify(&opened?),
        };
        if holds_blob(&target)? {
            return Ok(());
        }
        let Some(shared_folder) = self.store.shared_folder() else {
            return self.link_or_copy(blob, &info);
        };
        let shared = shared_folder.join(&info.name);
        if !holds_blob(&shared)? {
            // A damaged file must give up the name. Entries that have it keep their own links.
            let _ = fs::remove_file(&shared);
        } else if fs::hard_link(&shared, &target).is_ok() {
            return Ok(());
        }
        self.link_or_copy(blob, &info)?;
        // If this fails, the blob is only not shared.
        let _ = create_private_folder(&shared_folder).and_then(|()| fs::hard_link(target, shared));
        Ok(())
    }

    fn link_or_copy(&self, blob: &Blob, info: &BlobInfo) -> io::Result<()> {
        let source = blob.file();
        if blob.is_durable() {
            if !info.verify(source)? {
                return Err(io::Error::other(format!(
                    "what it started from is damaged: its {} file is truncated or altered",
                    info.name
                )));
            }
            let path = format!("/proc/self/fd/{}", source.as_raw_fd());
            let target = self.folder.join(&info.name);
            if linkat(CWD, path, CWD, target, AtFlags::SYMLINK_FOLLOW).is_ok() {
                return Ok(());
            }
        }
        debug!(blob = info.name, folder = ?self.folder, "copying a blob");
        let _reservation = Reservation::new(&self.folder, source.metadata()?.blocks() * 512)?;
        let copy = self.write(&info.name, |draft| {
            draft.set_len(info.length)?;
            sparse::copy(source, sparse::ranges_with_data(source)?, draft)
        })?;
        checksum::record(&copy, info.checksum);
        Ok(())
    }

    /// Writes a file atomically. The lock lets every draft have the same name.
    fn write(&self, name: &str, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
        let draft = tempfile::Builder::new()
            .prefix(self.store.layout.draft)
            .rand_bytes(0)
            .tempfile_in(&self.folder)?;
        write_and_rename(draft, &self.folder.join(name), fill)
    }

    /// Deletes the draft, and our files that the manifest doesn't name.
    fn remove_leftovers(&self) {
        let layout = self.store.layout;
        let _ = fs::remove_file(self.folder.join(layout.draft));
        let in_use = match self.manifest() {
            Ok(manifest) => (layout.files_in_use)(&manifest),
            Err(error) if error.kind() == ErrorKind::NotFound => Some(Vec::new()),
            Err(_) => None,
        };
        let Some(in_use) = in_use else {
            return;
        };
        for name in list(&self.folder).unwrap_or_default() {
            if (layout.is_ours)(&name) && !in_use.contains(&name) {
                let _ = fs::remove_file(self.folder.join(&name));
                // Over 9p, removing the name by which a file is open would harm its other names.
                if !self.store.is_borrowed(&name) {
                    self.store.unshare_if_unused(&name);
                }
            }
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // This fails unless the folder is empty.
        let _ = fs::remove_dir(&self.folder);
    }
}

/// The names in `folder` that are UTF-8.
fn list(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for child in fs::read_dir(folder)? {
        names.extend(child?.file_name().into_string());
    }
    Ok(names)
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
