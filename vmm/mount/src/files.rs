//! The regular files that the guest has open.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::nodes::NodeId;
use crate::root::Stat;

pub(crate) type Handle = u64;

pub(crate) const MAX_OPEN_FILES: usize = 16_384;

#[derive(Debug)]
pub(crate) struct OpenFile {
    pub(crate) file: File,
    pub(crate) node: NodeId,
    /// `RDONLY`, `WRONLY` or `RDWR`.
    pub(crate) access: OFlags,
}

#[derive(Debug)]
pub(crate) struct OpenFiles {
    files: HashMap<Handle, OpenFile>,
    by_node: BTreeSet<(NodeId, Handle)>,
    next_handle: Handle,
}

impl OpenFiles {
    pub(crate) fn new(first_handle: Handle) -> Self {
        Self {
            files: HashMap::new(),
            by_node: BTreeSet::new(),
            next_handle: first_handle,
        }
    }

    pub(crate) fn check_room(&self) -> io::Result<()> {
        if self.files.len() >= MAX_OPEN_FILES {
            return Err(Errno::NFILE.into());
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, file: OpenFile) -> Handle {
        // A forged state may use any handle, and replacing one would hide its locks' files.
        while self.files.contains_key(&self.next_handle) {
            self.next_handle = self.next_handle.wrapping_add(1);
        }
        let handle = self.next_handle;
        self.next_handle = handle.wrapping_add(1);
        self.insert(handle, file);
        handle
    }

    pub(crate) fn insert(&mut self, handle: Handle, file: OpenFile) {
        self.remove(handle);
        self.by_node.insert((file.node, handle));
        self.files.insert(handle, file);
    }

    pub(crate) fn remove(&mut self, handle: Handle) {
        if let Some(file) = self.files.remove(&handle) {
            self.by_node.remove(&(file.node, handle));
        }
    }

    /// A handle is unknown if it could not be opened again in a copy of the guest.
    pub(crate) fn get(&self, handle: Handle) -> io::Result<&OpenFile> {
        Ok(self.files.get(&handle).ok_or(Errno::STALE)?)
    }

    pub(crate) fn handles_of(&self, node: NodeId) -> impl Iterator<Item = Handle> {
        let range = self.by_node.range((node, 0)..=(node, Handle::MAX));
        range.map(|&(_, handle)| handle)
    }

    /// The node's file, even if it has no name any more.
    pub(crate) fn any_of(&self, node: NodeId) -> Option<&File> {
        let handle = self.handles_of(node).next()?;
        Some(&self.files.get(&handle)?.file)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Handle, &OpenFile)> {
        self.files.iter().map(|(&handle, file)| (handle, file))
    }

    /// The space of the files that are deleted, and that only these handles keep.
    pub(crate) fn unlinked_bytes(&self) -> u64 {
        let stats = self.files.values().flat_map(|open| Stat::of(&open.file));
        let blocks_by_inode: HashMap<_, _> = stats
            .filter(|stat| stat.0.stx_nlink == 0)
            .map(|stat| (stat.0.stx_ino, stat.0.stx_blocks))
            .collect();
        blocks_by_inode.values().sum::<u64>() * 512
    }
}
