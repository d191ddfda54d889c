//! A server's state, with which the server of a copy of the guest continues.
//!
//! The guest keeps it, so it is untrusted. Saved sandboxes hold it, so these structs are a stored
//! format: a change takes a new variant of [`State`].

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use rustix::fs::{FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};
use spacelet_protocol::Bytes;
use spacelet_protocol::mount::{MAX_STATE, ROOT_NODE};

use crate::files::OpenFile;
use crate::folder::{Folder, access_mode};
use crate::locks::{Lock, MAX_WAITERS, Owner};
use crate::nodes::{Node, NodeId};
use crate::root::{Identity, Name, Stat};

/// After a pause, the previous server holds its locks until it has been killed.
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum State {
    Version1 {
        nodes: Vec<SavedNode>,
        files: Vec<SavedFile>,
        /// Each with the time at which its file last changed.
        locks: Vec<(SavedLock, (i64, u32))>,
        /// Each with the id of its request.
        waiters: Vec<(u64, SavedLock)>,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct SavedNode {
    id: u64,
    parent: u64,
    name: Bytes,
    lookups: u64,
    /// The fields of an `Identity`. A folder has none, and is whichever folder has its path.
    identity: Option<(u32, u64, (i64, u32))>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct SavedFile {
    handle: u64,
    node: u64,
    access: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct SavedLock {
    handle: u64,
    node: u64,
    owner: u64,
    uses_flock: bool,
    kind: i32,
    start: u64,
    end: u64,
}

impl Folder {
    /// If the state would be too long, it has only folders and open files, or else no nodes at all.
    pub(crate) fn save(&self) -> io::Result<Vec<u8>> {
        let bytes = self.save_with(self.tree.nodes.iter().map(|(id, _)| id))?;
        if bytes.len() <= MAX_STATE {
            return Ok(bytes);
        }
        let is_needed = |&id: &NodeId| {
            self.files.any_of(id).is_some() || self.tree.is_folder(id).unwrap_or(false)
        };
        let bytes = self.save_with(self.tree.nodes.iter().map(|(id, _)| id).filter(is_needed))?;
        if bytes.len() <= MAX_STATE {
            return Ok(bytes);
        }
        self.save_with(std::iter::empty())
    }

    fn save_with(&self, ids: impl Iterator<Item = NodeId>) -> io::Result<Vec<u8>> {
        let save_node = |id| {
            let node = self.tree.nodes.get(id).ok()?;
            let (parent, name) = node.place.as_ref()?;
            let identity = node
                .identity
                .filter(|identity| !identity.is(FileType::Directory));
            Some(SavedNode {
                id,
                parent: *parent,
                name: name.as_bytes().to_vec().into(),
                lookups: node.lookups,
                identity: identity
                    .map(|identity| (identity.kind, identity.inode, identity.made_at)),
            })
        };
        let save_file = |(handle, open): (u64, &OpenFile)| SavedFile {
            handle,
            node: open.node,
            access: open.access.bits(),
        };
        let save_lock = |lock: Lock| {
            let changed_at = self.changed_at(lock.owner.node).unwrap_or_default();
            (SavedLock::from(&lock), changed_at)
        };
        let waiters = self.locks.waiters.iter();
        let state = State::Version1 {
            nodes: ids.filter_map(save_node).collect(),
            files: self.files.iter().map(save_file).collect(),
            locks: self.locks.iter().map(save_lock).collect(),
            waiters: waiters.map(|(id, lock)| (*id, lock.into())).collect(),
        };
        postcard::to_stdvec(&state).map_err(io::Error::other)
    }

    /// What can't be restored is left out, and so is stale when the guest next uses it.
    pub(crate) fn restore(&mut self, bytes: &[u8]) -> io::Result<()> {
        let State::Version1 {
            nodes,
            files,
            locks,
            waiters,
        } = postcard::from_bytes(bytes).map_err(io::Error::other)?;
        self.restore_nodes(nodes)?;
        for file in files {
            if let Ok(open) = self.reopen(file.node, access_mode(file.access)?) {
                self.files.insert(file.handle, open);
            }
        }
        self.restore_locks(locks);
        let waiters = waiters.into_iter().take(MAX_WAITERS);
        self.locks.waiters = waiters.map(|(id, lock)| (id, lock.into())).collect();
        Ok(())
    }

    fn restore_nodes(&mut self, saved: Vec<SavedNode>) -> io::Result<()> {
        let nodes = &mut self.tree.nodes;
        for node in saved.iter().filter(|node| node.id != ROOT_NODE) {
            let identity = node.identity.map(|(kind, inode, made_at)| Identity {
                kind,
                inode,
                made_at,
            });
            nodes.insert(node.id, Node::new(identity, node.lookups))?;
        }
        for node in saved {
            nodes.set_place(node.id, node.parent, Name::new(&node.name)?);
        }
        Ok(())
    }

    /// A file may be open with rights that its mode doesn't give, as Git's new objects are.
    fn reopen(&mut self, node: NodeId, access: OFlags) -> io::Result<OpenFile> {
        match self.open(node, access) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let mode = self.tree.find(node)?.stat.mode();
                self.set_mode(node, (mode | Mode::RUSR | Mode::WUSR).bits())?;
                let opened = self.open(node, access);
                self.set_mode(node, mode.bits())?;
                Ok(opened?.0)
            }
            opened => Ok(opened?.0),
        }
    }

    /// A program must not go on as if it had held a lock all along. So if another has the lock now,
    /// or the file has changed, its handles become stale.
    fn restore_locks(&mut self, saved: Vec<(SavedLock, (i64, u32))>) {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        let mut lost = BTreeSet::new();
        for (lock, changed_at) in saved {
            let lock = Lock::from(lock);
            let mut taken = self.set_lock(&lock);
            while taken.is_err() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
                taken = self.set_lock(&lock);
            }
            if taken.is_err() || self.changed_at(lock.owner.node) != Some(changed_at) {
                lost.insert(lock.owner.node);
            }
        }
        for node in lost {
            for handle in Vec::from_iter(self.files.handles_of(node)) {
                self.close(handle);
            }
        }
    }

    fn changed_at(&self, node: NodeId) -> Option<(i64, u32)> {
        Some(Stat::of(self.files.any_of(node)?).ok()?.changed_at())
    }
}

impl From<&Lock> for SavedLock {
    fn from(lock: &Lock) -> Self {
        Self {
            handle: lock.handle,
            node: lock.owner.node,
            owner: lock.owner.id,
            uses_flock: lock.owner.uses_flock,
            kind: lock.kind,
            start: *lock.range.start(),
            end: *lock.range.end(),
        }
    }
}

impl From<SavedLock> for Lock {
    fn from(saved: SavedLock) -> Self {
        Self {
            handle: saved.handle,
            owner: Owner {
                node: saved.node,
                id: saved.owner,
                uses_flock: saved.uses_flock,
            },
            kind: saved.kind,
            range: saved.start..=saved.end,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let lock = || SavedLock {
            handle: 8,
            node: 2,
            owner: 9,
            uses_flock: true,
            kind: 1,
            start: 10,
            end: 11,
        };
        let state = State::Version1 {
            nodes: vec![SavedNode {
                id: 2,
                parent: 1,
                name: Bytes::from(*b"a"),
                lookups: 3,
                identity: Some((4, 5, (6, 7))),
            }],
            files: vec![SavedFile {
                handle: 8,
                node: 2,
                access: 1,
            }],
            locks: vec![(lock(), (12, 13))],
            waiters: vec![(14, lock())],
        };
        let golden: [&[u8]; 5] = [
            &[0],
            &[1, 2, 1, 1, b'a', 3, 1, 4, 5, 12, 7],
            &[1, 8, 2, 1],
            &[1, 8, 2, 9, 1, 2, 10, 11, 24, 13],
            &[1, 14, 8, 2, 9, 1, 2, 10, 11],
        ];
        assert_eq!(postcard::from_bytes(&golden.concat()), Ok(state));
    }
}
