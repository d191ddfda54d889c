//! Files and folders that get their name only once they are complete and on disk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use tempfile::{NamedTempFile, TempDir};

/// Begins the name of a file that [`write_atomically`] is still writing.
pub(crate) const DRAFT_PREFIX: &str = ".draft-";

/// Creates or replaces the file `path`, which only its owner can read. After a crash it holds the
/// old bytes or the new ones, and a file `.draft-*` may be left beside it.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = parent_of(path);
    let draft = NamedTempFile::with_prefix_in(DRAFT_PREFIX, folder)?;
    write_and_rename(draft, path, |mut file| file.write_all(bytes))?;
    sync_folder(folder)
}

/// Has `fill` write `draft`, syncs it and renames it to `path`. The caller syncs the folder.
pub(crate) fn write_and_rename(
    draft: NamedTempFile,
    path: &Path,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<File> {
    fill(draft.as_file())?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path)?)
}

/// A folder that is filled under a temporary name. It is deleted on drop unless it was published.
#[derive(Debug)]
pub struct StagedFolder(TempDir);

impl StagedFolder {
    /// Creates it in `parent`, with a name that starts with `prefix`.
    pub fn new_in(parent: &Path, prefix: &str) -> io::Result<Self> {
        TempDir::with_prefix_in(prefix, parent).map(Self)
    }

    /// Creates it in the folder that will hold `target`.
    pub fn beside(target: &Path, prefix: &str) -> io::Result<Self> {
        Self::new_in(parent_of(target), prefix)
    }

    /// Where to write its files.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Renames it to `target`, durably. The caller has synced its files.
    ///
    /// This fails unless `target` is absent or an empty folder, and may then be tried again.
    pub fn publish(&self, target: &Path) -> io::Result<()> {
        sync_folder(self.path())?;
        fs::rename(self.path(), target)?;
        sync_folder(parent_of(target))
    }
}

/// Creates `path` and its missing parents, for the owner only.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes the changes to a folder's list of names durable.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some shared file systems cannot sync a folder.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

fn parent_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn count(folder: &TempDir) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_no_draft() {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, b"first").unwrap();
        write_atomically(&path, b"second").unwrap();
        let draft = NamedTempFile::new_in(&folder).unwrap();
        write_and_rename(draft, &path, |_| Err(ErrorKind::StorageFull.into())).unwrap_err();
        assert_eq!(fs::read(&path).unwrap(), b"second");
        assert_eq!(path.metadata().unwrap().mode() & 0o077, 0);
        assert_eq!(count(&folder), 1);
    }

    #[test]
    fn a_staged_folder_never_replaces_a_published_one() {
        let parent = TempDir::new().unwrap();
        let target = parent.path().join("target");
        for (content, is_published) in [("first", true), ("second", false)] {
            let staged = StagedFolder::beside(&target, ".staged-").unwrap();
            fs::write(staged.path().join("file"), content).unwrap();
            assert_eq!(staged.publish(&target).is_ok(), is_published);
        }
        assert_eq!(fs::read(target.join("file")).unwrap(), b"first");
        assert_eq!(count(&parent), 1);
    }
}
