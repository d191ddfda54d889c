//! Folders and what they hold, and following a path through them.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use tar::EntryType;

use super::extent::Extent;
use super::host_file::HostFile;
use crate::paths::components;
use crate::problem::Problem;

/// How many one path may pass through, as in Linux.
const MAX_SYMLINKS: usize = 40;
/// Bounds the names that are looked up for one path, those in its links' targets included.
const MAX_LOOKUPS: usize = 1024;

pub(super) type Name = Box<[u8]>;

#[derive(Clone)]
pub(crate) struct Metadata {
    pub(crate) mode: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mtime: u32,
    pub(crate) xattrs: Box<[(Vec<u8>, Vec<u8>)]>,
}

impl Metadata {
    pub(crate) fn owned_by_root(mode: u16, mtime: u32) -> Self {
        Self {
            mode,
            uid: 0,
            gid: 0,
            mtime,
            xattrs: Box::default(),
        }
    }

    /// For a file that is made now.
    pub(crate) fn new(mode: u16, (uid, gid): (u32, u32)) -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self {
            uid,
            gid,
            ..Self::owned_by_root(mode, now.try_into().unwrap_or(u32::MAX))
        }
    }

    /// Whether this is what a folder gets when a tar has only its contents.
    pub(crate) fn is_implied(&self) -> bool {
        (self.mode, self.uid, self.gid, self.mtime) == (0o755, 0, 0, 0)
    }
}

pub(crate) enum Content {
    Stored(Extent),
    Memory(Vec<u8>),
    Host(HostFile),
    Symlink(Box<[u8]>),
    /// A character device, a block device or a FIFO, with its major and minor numbers.
    Special(EntryType, (u32, u32)),
}

impl Content {
    /// `None` unless it is a regular file's.
    pub(crate) fn size(&self) -> Option<u64> {
        match self {
            Self::Stored(extent) => Some(extent.size),
            Self::Memory(bytes) => Some(bytes.len() as u64),
            Self::Host(file) => Some(file.size),
            Self::Symlink(_) | Self::Special(..) => None,
        }
    }

    /// Reads at most [`size`](Self::size) bytes.
    pub(crate) fn open(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Stored(extent) => Box::new(extent.clone()),
            Self::Memory(bytes) => Box::new(&bytes[..]),
            Self::Host(file) => Box::new(file.open()?),
            Self::Symlink(_) | Self::Special(..) => Box::new(io::empty()),
        })
    }
}

/// Anything but a folder. Its hard links share it.
pub(crate) struct Leaf {
    pub(crate) metadata: Metadata,
    pub(crate) content: Content,
}

pub(super) enum Node {
    Folder(Box<Folder>),
    Leaf(Arc<Leaf>),
}

impl Node {
    pub(super) fn leaf(&self) -> Option<&Arc<Leaf>> {
        match self {
            Self::Leaf(leaf) => Some(leaf),
            Self::Folder(_) => None,
        }
    }

    fn folder(&self) -> Option<&Folder> {
        match self {
            Self::Folder(folder) => Some(folder),
            Self::Leaf(_) => None,
        }
    }

    pub(super) fn folder_mut(&mut self) -> Option<&mut Folder> {
        match self {
            Self::Folder(folder) => Some(folder),
            Self::Leaf(_) => None,
        }
    }
}

pub(super) struct Child {
    pub(super) node: Node,
    /// The last layer that named this child, or something inside it.
    pub(super) layer: u32,
}

impl Child {
    /// Whether a layer after `layer` has changed it, or anything inside it.
    pub(super) fn has_changed_since(&self, layer: u32) -> bool {
        let folder = self.node.folder();
        self.layer > layer || folder.is_some_and(|folder| folder.last_whiteout > layer)
    }

    /// Drops what came before `layer`, and tells whether anything is left.
    fn remove_older_than(&mut self, layer: u32) -> bool {
        if self.layer == layer
            && let Some(folder) = self.node.folder_mut()
        {
            folder.remove_older_than(layer);
        }
        self.layer == layer
    }
}

pub(super) struct Folder {
    pub(super) metadata: Metadata,
    pub(super) children: BTreeMap<Name, Child>,
    /// Nothing in the folder is from before this layer, which makes a repeated whiteout cheap.
    pub(super) oldest_layer: u32,
    /// The names that whiteouts have removed, each with that whiteout's layer.
    pub(super) removed: BTreeMap<Name, u32>,
    /// The last layer that had a whiteout in this folder, or below it.
    last_whiteout: u32,
}

impl Folder {
    pub(super) fn new(layer: u32) -> Self {
        Self {
            metadata: Metadata::owned_by_root(0o755, 0),
            children: BTreeMap::new(),
            oldest_layer: layer,
            removed: BTreeMap::new(),
            last_whiteout: 0,
        }
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<&Node> {
        Some(&self.children.get(name)?.node)
    }

    /// The folder at a resolved path.
    pub(super) fn folder(&self, names: &[Name]) -> Option<&Self> {
        names
            .iter()
            .try_fold(self, |folder, name| folder.get(name)?.folder())
    }

    /// The folder at a resolved path, in which `layer` has a whiteout.
    pub(super) fn folder_for_whiteout(&mut self, names: &[Name], layer: u32) -> Option<&mut Self> {
        names.iter().try_fold(self, |parent, name| {
            let folder = parent.children.get_mut(name)?.node.folder_mut()?;
            folder.last_whiteout = layer;
            Some(folder)
        })
    }

    /// Drops all that came before `layer`, at any depth.
    pub(super) fn remove_older_than(&mut self, layer: u32) {
        if self.oldest_layer < layer {
            self.children
                .retain(|_, child| child.remove_older_than(layer));
            self.oldest_layer = layer;
        }
    }

    /// As [`remove_older_than`](Self::remove_older_than), for one name.
    pub(super) fn apply_whiteout(&mut self, name: &[u8], layer: u32) {
        if self
            .children
            .get_mut(name)
            .is_some_and(|child| !child.remove_older_than(layer))
        {
            self.children.remove(name);
            self.removed.insert(name.into(), layer);
        }
    }

    /// The path without links, `.` or `..`, with this folder as the root. It need not exist.
    pub(super) fn resolve(&self, path: &[u8]) -> Result<Vec<Name>, Problem> {
        let mut resolved: Vec<(&[u8], Option<&Self>)> = Vec::new();
        let mut pending = vec![components(path)];
        let mut links = 0;
        let mut lookups = 0;
        while let Some(names) = pending.last_mut() {
            let Some(name) = names.next() else {
                pending.pop();
                continue;
            };
            lookups += 1;
            if lookups > MAX_LOOKUPS || links > MAX_SYMLINKS {
                return Err("its symbolic links loop, or lead too far".into());
            }
            let current = resolved.last().map_or(Some(self), |(_, folder)| *folder);
            let node = current.and_then(|folder| folder.get(name));
            match (name, node.and_then(Node::leaf).map(|leaf| &leaf.content)) {
                (b"" | b".", _) => {}
                (b"..", _) => drop(resolved.pop()),
                (_, Some(Content::Symlink(target))) => {
                    links += 1;
                    if target.starts_with(b"/") {
                        resolved.clear();
                    }
                    pending.push(components(target));
                }
                _ => resolved.push((name, node.and_then(Node::folder))),
            }
        }
        Ok(resolved.into_iter().map(|(name, _)| name.into()).collect())
    }
}
