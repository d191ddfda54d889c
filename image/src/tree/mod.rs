//! A root file system that is put together from untrusted layers, and packed into a disk.
//!
//! Only an index is kept. The files' bytes stay in the layers, and nothing is unpacked on the host.

mod extent;
mod host_file;
mod index;
mod layer;
mod limits;
mod listing;
pub(crate) mod reader;
mod squashfs;
mod tar_writer;
mod writer;

use std::collections::HashSet;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

pub(crate) use self::extent::Extent;
pub(crate) use self::host_file::HostFile;
use self::index::Folder;
pub(crate) use self::index::{Content, Leaf, Metadata};
pub(crate) use self::limits::Budget;
pub use self::limits::Limits;
pub(crate) use self::listing::{Entry, Listing};
pub(crate) use self::tar_writer::TarWriter;

const MAX_READ_BYTES: u64 = 4 << 20;

/// An index of paths, with their metadata and the place of their bytes.
///
/// After an error it may hold a part of what was being added.
#[derive(derive_more::Debug)]
#[debug("Tree {{ budget: {budget:?}, .. }}")]
pub struct Tree {
    root: Folder,
    budget: Budget,
    /// The number of the layer that was added last.
    layer: u32,
    /// See [`end_base`](Self::end_base).
    last_base_layer: u32,
    /// The bytes of all names, link targets and extended attributes.
    name_bytes: u64,
    /// The distinct user and group ids.
    ids: HashSet<u32>,
}

impl Tree {
    /// An empty tree.
    pub fn new(limits: Limits) -> Self {
        Self {
            root: Folder::new(0),
            budget: Budget::new(limits),
            layer: 0,
            last_base_layer: 0,
            name_bytes: 0,
            ids: HashSet::from([0]),
        }
    }

    /// The bytes of a file, following links inside the tree. `None` if it is missing or over 4 MiB.
    pub fn read(&self, path: &Path) -> Option<Vec<u8>> {
        let (mut file, size) = self
            .open(path)
            .filter(|(_, size)| *size <= MAX_READ_BYTES)?;
        let mut bytes = vec![0; size as usize];
        file.read_exact(&mut bytes).ok()?;
        Some(bytes)
    }

    /// Whether this is a regular file, following links inside the tree.
    pub fn is_file(&self, path: &Path) -> bool {
        self.open(path).is_some()
    }

    /// Whether this is a folder, following links inside the tree.
    pub fn is_folder(&self, path: &Path) -> bool {
        self.root
            .resolve(path.as_os_str().as_bytes())
            .is_ok_and(|names| self.root.folder(&names).is_some())
    }

    /// Whether the last name in this path is a symbolic link.
    pub fn is_link(&self, path: &Path) -> bool {
        self.leaf(path)
            .is_some_and(|leaf| matches!(leaf.content, Content::Symlink(_)))
    }

    /// What the last name in this path is, unless that is a folder. A link there is not followed.
    pub(crate) fn leaf(&self, path: &Path) -> Option<&Arc<Leaf>> {
        let parents = self.root.resolve(path.parent()?.as_os_str().as_bytes());
        let folder = self.root.folder(&parents.ok()?)?;
        folder.get(path.file_name()?.as_bytes())?.leaf()
    }

    /// A regular file and its size, following links inside the tree.
    pub(crate) fn open(&self, path: &Path) -> Option<(Box<dyn Read + '_>, u64)> {
        let names = self.root.resolve(path.as_os_str().as_bytes()).ok()?;
        let (name, parents) = names.split_last()?;
        let content = &self.root.folder(parents)?.get(name)?.leaf()?.content;
        Some((content.open().ok()?, content.size()?))
    }
}
