//! Takes the guest's file locks on the host, so that the host's programs and other guests see them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::ops::RangeInclusive;

use rangemap::RangeInclusiveMap;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::files::{Handle, MAX_OPEN_FILES};
use crate::nodes::NodeId;
use crate::sys;

/// The end of a lock that reaches to the end of its file, however that grows.
pub(crate) const END_OF_FILE: u64 = i64::MAX as u64;
/// Each range takes memory in the host's kernel.
const MAX_RANGES: usize = 65_536;
pub(crate) const MAX_WAITERS: usize = 1024;

/// A process, or for `flock` an open file, that locks one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner {
    pub(crate) node: NodeId,
    pub(crate) id: u64,
    pub(crate) uses_flock: bool,
}

/// A request to take or release a lock.
#[derive(Debug, Clone)]
pub(crate) struct Lock {
    pub(crate) handle: Handle,
    pub(crate) owner: Owner,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub(crate) kind: i32,
    pub(crate) range: RangeInclusive<u64>,
}

/// One owner's locks on one file.
#[derive(Debug)]
struct Held {
    /// Opened for this owner alone, since the host's locks belong to an open file.
    file: File,
    /// The handle through which it last took a lock.
    handle: Handle,
    ranges: RangeInclusiveMap<u64, i32>,
}

#[derive(Debug, Default)]
pub(crate) struct Locks {
    held: BTreeMap<Owner, Held>,
    range_count: usize,
    /// The requests that wait for a lock, each with its id.
    pub(crate) waiters: Vec<(u64, Lock)>,
}

impl Lock {
    fn to_flock(&self) -> io::Result<libc::flock> {
        let (start, end) = self.range.clone().into_inner();
        let is_known = matches!(self.kind, libc::F_RDLCK | libc::F_WRLCK | libc::F_UNLCK);
        if start > end || end > END_OF_FILE || !is_known {
            return Err(Errno::INVAL.into());
        }
        let length = if end == END_OF_FILE {
            0
        } else {
            end - start + 1
        };
        Ok(libc::flock {
            l_type: self.kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: start as i64,
            l_len: length as i64,
            l_pid: 0,
        })
    }
}

impl Locks {
    /// Fails with `EAGAIN` if someone else has the lock. `open` opens the file for a new owner.
    pub(crate) fn set(
        &mut self,
        lock: &Lock,
        open: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<()> {
        let request = lock.to_flock()?;
        let is_unlock = lock.kind == libc::F_UNLCK;
        let is_full = self.held.len() >= MAX_OPEN_FILES || self.range_count >= MAX_RANGES;
        // Unlocking the middle of a range adds one too.
        if is_full && !(is_unlock && *lock.range.start() == 0) {
            return Err(Errno::NOLCK.into());
        }
        if !is_unlock && self.has_own_conflict(lock) {
            return Err(Errno::AGAIN.into());
        }
        let held = match self.held.entry(lock.owner) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_unlock => return Ok(()),
            Entry::Vacant(entry) => entry.insert(Held {
                file: open()?,
                handle: lock.handle,
                ranges: RangeInclusiveMap::new(),
            }),
        };
        if lock.owner.uses_flock {
            let operation = match lock.kind {
                libc::F_RDLCK => FlockOperation::NonBlockingLockShared,
                libc::F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                _ => FlockOperation::NonBlockingUnlock,
            };
            flock(&held.file, operation)?;
        } else {
            sys::set_lock(&held.file, request)?;
        }
        held.handle = lock.handle;
        self.range_count -= held.ranges.len();
        if is_unlock {
            held.ranges.remove(lock.range.clone());
        } else {
            held.ranges.insert(lock.range.clone(), lock.kind);
        }
        self.range_count += held.ranges.len();
        Ok(())
    }

    /// The kind and range of a lock that conflicts with `lock`, or else the kind `F_UNLCK`. `file`
    /// is the handle's own, which holds no lock.
    pub(crate) fn find_conflict(
        &self,
        lock: &Lock,
        file: &File,
    ) -> io::Result<(i32, RangeInclusive<u64>)> {
        let file = self.held.get(&lock.owner).map_or(file, |held| &held.file);
        let found = sys::find_conflict(file, lock.to_flock()?)?;
        let start = found.l_start as u64;
        let end = match found.l_len as u64 {
            0 => END_OF_FILE,
            length => start + length - 1,
        };
        Ok((found.l_type.into(), start..=end))
    }

    /// The owners of locks on a file with no name share one open file, so the host can't tell them apart.
    fn has_own_conflict(&self, lock: &Lock) -> bool {
        let is_other =
            |owner: &Owner| owner.uses_flock == lock.owner.uses_flock && owner.id != lock.owner.id;
        self.of_node(lock.owner.node)
            .filter(|(owner, _)| is_other(owner))
            .flat_map(|(_, held)| held.ranges.overlapping(&lock.range))
            .any(|(_, &kind)| kind == libc::F_WRLCK || lock.kind == libc::F_WRLCK)
    }

    /// Releases the locks of a process that has closed one of its descriptors of the file.
    pub(crate) fn release_owner(&mut self, owner: Owner) {
        let Some(held) = self.held.remove(&owner) else {
            return;
        };
        self.range_count -= held.ranges.len();
        // Closing is not enough if the open file is shared with a handle.
        let unlock = Lock {
            handle: held.handle,
            owner,
            kind: libc::F_UNLCK,
            range: 0..=END_OF_FILE,
        };
        let _ = unlock
            .to_flock()
            .and_then(|request| sys::set_lock(&held.file, request));
    }

    /// Releases the locks that were taken through a handle.
    pub(crate) fn release_handle(&mut self, node: NodeId, handle: Handle) {
        let owners: Vec<_> = self
            .of_node(node)
            .filter(|(_, held)| held.handle == handle)
            .map(|(&owner, _)| owner)
            .collect();
        for owner in owners {
            self.release_owner(owner);
        }
    }

    fn of_node(&self, node: NodeId) -> impl Iterator<Item = (&Owner, &Held)> {
        let first = Owner {
            node,
            id: 0,
            uses_flock: false,
        };
        let rest = self.held.range(first..);
        rest.take_while(move |(owner, _)| owner.node == node)
    }

    /// The requests that would take all held locks again.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Lock> {
        self.held.iter().flat_map(|(&owner, held)| {
            held.ranges.iter().map(move |(range, &kind)| Lock {
                handle: held.handle,
                owner,
                kind,
                range: range.clone(),
            })
        })
    }
}
