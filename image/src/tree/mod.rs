//! A root file system that is put together from untrusted layers, and packed into a disk.
//!
//! Only an index is kept. The files' bytes stay in the layers, and nothing is unpacked on the host.

pub(crate) mod archive;
mod disk;
mod index;
mod layer;
mod writer;

use std::collections::HashSet;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use crate::Error;
use crate::problem::{Problem, refuse};
use index::{Content, Folder, Leaf, Metadata, Node};

const MAX_READ: u64 = 4 << 20;

/// How much an image may hold. What a later layer replaces or removes still counts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The unpacked size of all layers; 32 GiB by default.
    pub bytes: u64,
    /// The number of files, folders and links in all layers; 2,000,000 by default.
    pub entries: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            bytes: 32 << 30,
            entries: 2_000_000,
        }
    }
}

/// What has been used of some [`Limits`].
#[derive(Debug)]
pub(crate) struct Budget {
    limits: Limits,
    bytes: u64,
    entries: u64,
}

impl Budget {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            bytes: 0,
            entries: 0,
        }
    }

    pub(crate) fn spend(&mut self, entries: u64, bytes: u64) -> Result<(), Problem> {
        self.entries = self.entries.saturating_add(entries);
        self.bytes = self.bytes.saturating_add(bytes);
        let Limits { bytes, entries } = self.limits;
        if self.entries > entries {
            return Err(format!("it is past the limit of {entries} files"));
        }
        if self.bytes > bytes {
            return Err(format!(
                "it unpacks to more than the limit of {bytes} bytes"
            ));
        }
        Ok(())
    }
}

/// An index of paths, with their metadata and the place of their bytes.
///
/// After an error it may hold a part of what was being added.
pub struct Tree {
    root: Folder,
    budget: Budget,
    /// The number of the layer that was added last.
    layer: u32,
    /// The bytes of all names, link targets and extended attributes.
    text: u64,
    /// Those of users and of groups.
    ids: HashSet<u32>,
}

impl Tree {
    /// An empty tree.
    pub fn new(limits: Limits) -> Self {
        Self {
            root: Folder::new(0),
            budget: Budget::new(limits),
            layer: 0,
            text: 0,
            ids: HashSet::from([0]),
        }
    }

    /// Adds an uncompressed tar with OCI whiteouts over what is there. `what` names it in errors.
    ///
    /// The file must not change while the tree is in use.
    pub fn apply(&mut self, layer: File, what: &str) -> Result<(), Error> {
        self.add_layer(layer, layer::Whiteouts::Remove)
            .map_err(|problem| refuse(what, problem))
    }

    /// As [`apply`](Self::apply), for a tar in which no name is special.
    pub(crate) fn apply_plain(&mut self, tar: File, what: &str) -> Result<(), Error> {
        self.add_layer(tar, layer::Whiteouts::AreFiles)
            .map_err(|problem| refuse(what, problem))
    }

    /// The bytes of a file, following links inside the tree. `None` if it is missing or over 4 MiB.
    pub fn read(&self, path: &Path) -> Option<Vec<u8>> {
        let (mut file, size) = self.open(path).filter(|(_, size)| *size <= MAX_READ)?;
        let mut bytes = vec![0; size as usize];
        file.read_exact(&mut bytes).ok().map(|()| bytes)
    }

    /// Whether this is a folder, following links inside the tree.
    pub fn is_folder(&self, path: &Path) -> bool {
        let resolved = self.root.resolve(path.as_os_str().as_bytes());
        resolved.is_ok_and(|names| self.root.folder(&names).is_some())
    }

    /// Whether the last name in this path is a symbolic link.
    pub fn is_link(&self, path: &Path) -> bool {
        let leaf = || {
            let parents = self.root.resolve(path.parent()?.as_os_str().as_bytes());
            let folder = self.root.folder(&parents.ok()?)?;
            folder.get(path.file_name()?.as_bytes())?.leaf()
        };
        leaf().is_some_and(|it| matches!(it.content, Content::Symlink(_)))
    }

    /// Makes or replaces a file that belongs to root, with mode 644, and makes its parents.
    ///
    /// A symbolic link at `path` is itself replaced.
    pub fn write(&mut self, path: &Path, bytes: Vec<u8>) -> Result<(), Error> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let metadata = Metadata::of_root(0o644, now.try_into().unwrap_or(u32::MAX));
        let size = bytes.len() as u64;
        let content = Content::Memory(bytes);
        let node = Node::Leaf(Arc::new(Leaf { metadata, content }));
        self.budget
            .spend(1, size)
            .and_then(|()| self.put(path.as_os_str().as_bytes(), node))
            .map_err(|problem| refuse(format!("the path {}", path.display()), problem))
    }

    /// A regular file and its size, following links inside the tree.
    pub(crate) fn open(&self, path: &Path) -> Option<(Box<dyn Read + '_>, u64)> {
        let names = self.root.resolve(path.as_os_str().as_bytes()).ok()?;
        let (name, parents) = names.split_last()?;
        match &self.root.folder(parents)?.get(name)?.leaf()?.content {
            Content::Stored(extent) => Some((Box::new(extent.clone()), extent.size)),
            Content::Memory(bytes) => Some((Box::new(&bytes[..]), bytes.len() as u64)),
            _ => None,
        }
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tree = formatter.debug_struct("Tree");
        tree.field("budget", &self.budget).finish_non_exhaustive()
    }
}

/// A part of a file. Reading it moves its start, and never the file's own position.
#[derive(Clone)]
struct Extent {
    file: Arc<File>,
    offset: u64,
    size: u64,
}

impl Read for Extent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        if count == 0 && wanted > 0 {
            return Err(io::Error::other("a layer has shrunk"));
        }
        self.offset += count as u64;
        self.size -= count as u64;
        Ok(count)
    }
}

impl archive::Input for Extent {
    fn skip(&mut self, count: u64) -> io::Result<u64> {
        let count = count.min(self.size);
        self.offset += count;
        self.size -= count;
        Ok(count)
    }
}
