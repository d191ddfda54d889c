//! Folders and what they hold, and following a path through them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Extent;
use crate::problem::Problem;

/// As in Linux.
const MAX_LINKS: usize = 40;
/// Bounds the work for one path, however its links wind.
const MAX_STEPS: usize = 1024;

pub(super) type Name = Box<[u8]>;

pub(super) struct Metadata {
    pub(super) mode: u16,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) mtime: u32,
    pub(super) xattrs: Box<[(Vec<u8>, Vec<u8>)]>,
}

impl Metadata {
    pub(super) fn of_root(mode: u16, mtime: u32) -> Self {
        Self {
            mode,
            uid: 0,
            gid: 0,
            mtime,
            xattrs: Box::default(),
        }
    }
}

pub(super) enum Content {
    Stored(Extent),
    Memory(Vec<u8>),
    Symlink(Box<[u8]>),
    CharacterDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

/// Anything but a folder. Its hard links share it.
pub(super) struct Leaf {
    pub(super) metadata: Metadata,
    pub(super) content: Content,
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
    /// The last layer that named it, or something in it.
    pub(super) layer: u32,
}

impl Child {
    /// Drops what came before `layer`, and tells whether anything is left.
    fn keep_only(&mut self, layer: u32) -> bool {
        if let Some(folder) = self.node.folder_mut().filter(|_| self.layer == layer) {
            folder.keep_only(layer);
        }
        self.layer == layer
    }
}

pub(super) struct Folder {
    pub(super) metadata: Metadata,
    pub(super) children: BTreeMap<Name, Child>,
    /// Nothing in it is from before this layer, which makes a repeated whiteout cheap.
    oldest_layer: u32,
}

impl Folder {
    pub(super) fn new(layer: u32) -> Self {
        Self {
            metadata: Metadata::of_root(0o755, 0),
            children: BTreeMap::new(),
            oldest_layer: layer,
        }
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<&Node> {
        Some(&self.children.get(name)?.node)
    }

    /// The folder at a resolved path.
    pub(super) fn folder(&self, names: &[Name]) -> Option<&Self> {
        (names.iter()).try_fold(self, |folder, name| folder.get(name)?.folder())
    }

    pub(super) fn folder_mut(&mut self, names: &[Name]) -> Option<&mut Self> {
        names.iter().try_fold(self, |folder, name| {
            folder.children.get_mut(name)?.node.folder_mut()
        })
    }

    /// Drops all that came before `layer`, at any depth.
    pub(super) fn keep_only(&mut self, layer: u32) {
        if self.oldest_layer < layer {
            self.children.retain(|_, child| child.keep_only(layer));
            self.oldest_layer = layer;
        }
    }

    /// As [`keep_only`](Self::keep_only), for one name.
    pub(super) fn white_out(&mut self, name: &[u8], layer: u32) {
        if (self.children.get_mut(name)).is_some_and(|child| !child.keep_only(layer)) {
            self.children.remove(name);
        }
    }

    /// The path without links, `.` or `..`, with this folder as the root. It need not exist.
    pub(super) fn resolve(&self, path: &[u8]) -> Result<Vec<Name>, Problem> {
        let mut reached: Vec<(&[u8], Option<&Self>)> = Vec::new();
        let mut ahead = vec![components(path)];
        let (mut links, mut steps) = (0, 0);
        while let Some(names) = ahead.last_mut() {
            let Some(name) = names.next() else {
                ahead.pop();
                continue;
            };
            steps += 1;
            if steps > MAX_STEPS || links > MAX_LINKS {
                return Err("its symbolic links loop, or lead too far".into());
            }
            let here = reached.last().map_or(Some(self), |(_, folder)| *folder);
            let node = here.and_then(|folder| folder.get(name));
            match (name, node.and_then(Node::leaf).map(|leaf| &leaf.content)) {
                (b"" | b".", _) => {}
                (b"..", _) => drop(reached.pop()),
                (_, Some(Content::Symlink(target))) => {
                    links += 1;
                    if target.starts_with(b"/") {
                        reached.clear();
                    }
                    ahead.push(components(target));
                }
                _ => reached.push((name, node.and_then(Node::folder))),
            }
        }
        Ok(reached.into_iter().map(|(name, _)| name.into()).collect())
    }
}

pub(super) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}
