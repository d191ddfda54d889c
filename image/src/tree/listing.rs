//! Lists a part of a tree, so that it can be copied into another image.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Tree;
use super::index::{Folder, Leaf, Metadata, Node};

/// A folder without its contents, or anything else.
#[derive(Clone)]
pub(crate) enum Entry {
    Folder(Metadata),
    Leaf(Arc<Leaf>),
}

/// An entry, and all that it holds.
pub(crate) struct Listing {
    pub(crate) top: Entry,
    /// By paths from `top`, parents first.
    pub(crate) contents: Vec<(PathBuf, Entry)>,
}

impl Entry {
    pub(crate) fn metadata(&self) -> &Metadata {
        match self {
            Self::Folder(metadata) => metadata,
            Self::Leaf(leaf) => &leaf.metadata,
        }
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }
}

impl Listing {
    /// A listing of only `top`.
    pub(crate) fn of(top: Entry) -> Self {
        Self {
            top,
            contents: Vec::new(),
        }
    }

    /// Keeps the contents that `is_wanted` accepts, and the folders above them.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&Path) -> bool) {
        let mut kept: Vec<(PathBuf, Entry)> = Vec::new();
        for (path, entry) in self.contents.drain(..).rev() {
            if is_wanted(&path)
                || kept
                    .last()
                    .is_some_and(|(later, _)| later.starts_with(&path))
            {
                kept.push((path, entry));
            }
        }
        self.contents.extend(kept.into_iter().rev());
    }
}

impl From<Leaf> for Listing {
    fn from(leaf: Leaf) -> Self {
        Self::of(Entry::Leaf(leaf.into()))
    }
}

impl Tree {
    /// What is at `path`, following links inside the tree.
    pub(crate) fn list(&self, path: &Path) -> Option<Listing> {
        let names = self.root.resolve(path.as_os_str().as_bytes()).ok()?;
        let mut contents = Vec::new();
        let top = match self.root.folder(&names) {
            Some(folder) => {
                list_folder(folder, Path::new(""), &mut contents);
                Entry::Folder(folder.metadata.clone())
            }
            None => {
                let (name, parents) = names.split_last()?;
                Entry::Leaf(self.root.folder(parents)?.get(name)?.leaf()?.clone())
            }
        };
        Some(Listing { top, contents })
    }

    /// The paths of what the folder `path` holds directly, in order.
    pub(crate) fn children(&self, path: &Path) -> Vec<PathBuf> {
        let names = self.root.resolve(path.as_os_str().as_bytes());
        let folder = names.ok().and_then(|names| self.root.folder(&names));
        let names = folder.into_iter().flat_map(|folder| folder.children.keys());
        names
            .map(|name| path.join(OsStr::from_bytes(name)))
            .collect()
    }
}

fn list_folder(folder: &Folder, prefix: &Path, contents: &mut Vec<(PathBuf, Entry)>) {
    for (name, child) in &folder.children {
        let path = prefix.join(OsStr::from_bytes(name));
        match &child.node {
            Node::Leaf(leaf) => contents.push((path, Entry::Leaf(leaf.clone()))),
            Node::Folder(folder) => {
                contents.push((path.clone(), Entry::Folder(folder.metadata.clone())));
                list_folder(folder, &path, contents);
            }
        }
    }
}
