//! All that a server knows of its guest's use of the folder, and the operations on open files.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::unix::net::UnixStream;

use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

use crate::files::{Handle, OpenFile, OpenFiles};
use crate::listing::Listings;
use crate::locks::{Lock, Locks};
use crate::nodes::NodeId;
use crate::quota::{Quota, Reserve, bytes_touched};
use crate::root::{Root, Stat};
use crate::tree::{Found, Tree};

pub(crate) struct Folder {
    pub(crate) tree: Tree,
    pub(crate) files: OpenFiles,
    pub(crate) locks: Locks,
    pub(crate) listings: Listings,
    quota: Quota,
}

impl Folder {
    pub(crate) fn new(root: Root, first_id: u64, reserve: Option<Reserve>) -> Self {
        Self {
            tree: Tree::new(root, first_id),
            files: OpenFiles::new(first_id),
            locks: Locks::default(),
            listings: Listings::default(),
            quota: Quota::new(reserve),
        }
    }

    /// Fails unless the guest may make a change that takes `bytes` of space.
    pub(crate) fn charge(&mut self, bytes: u64) -> io::Result<()> {
        self.tree.root.check_writable()?;
        self.quota.charge(bytes, || self.files.unlinked_bytes())
    }

    pub(crate) fn needs_reports(&self) -> bool {
        self.quota.needs_reports(self.files.iter().next().is_some())
    }

    pub(crate) fn report_if_due(&mut self) {
        self.quota.report_if_due(|| self.files.unlinked_bytes());
    }

    /// As [`Tree::find`], but an open file is also found after it has lost its name.
    pub(crate) fn find(&mut self, id: NodeId) -> io::Result<Found> {
        self.tree.find(id).or_else(|error| {
            Ok(Found {
                id,
                stat: Stat::of(self.files.any_of(id).ok_or(error)?)?,
                is_cacheable: false,
            })
        })
    }

    pub(crate) fn open(&mut self, node: NodeId, access: OFlags) -> io::Result<(OpenFile, Found)> {
        if access != OFlags::RDONLY {
            self.tree.root.check_writable()?;
        }
        self.files.check_room()?;
        let (file, found) = self.tree.open(node, access)?;
        let file = file.into();
        Ok((OpenFile { file, node, access }, found))
    }

    pub(crate) fn close(&mut self, handle: Handle) {
        if let Ok(open) = self.files.get(handle) {
            self.locks.release_handle(open.node, handle);
        }
        self.files.remove(handle);
    }

    /// With no `offset`, the bytes go to the end of the file, wherever other writers have left it.
    pub(crate) fn write(
        &mut self,
        handle: Handle,
        bytes: &[u8],
        offset: Option<u64>,
    ) -> io::Result<usize> {
        // `pwritev2` would take the largest offset for the file's own position.
        if offset.is_some_and(|offset| offset > i64::MAX as u64) {
            return Err(Errno::FBIG.into());
        }
        self.charge(bytes_touched(offset.unwrap_or(0), bytes.len() as u64))?;
        let flags = match offset {
            Some(_) => ReadWriteFlags::empty(),
            None => ReadWriteFlags::APPEND,
        };
        let file = &self.files.get(handle)?.file;
        let bytes = [IoSlice::new(bytes)];
        Ok(pwritev2(file, &bytes, offset.unwrap_or(0), flags)?)
    }

    pub(crate) fn allocate(
        &mut self,
        handle: Handle,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        if !(FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE).contains(mode) {
            return Err(Errno::OPNOTSUPP.into());
        }
        if mode.contains(FallocateFlags::PUNCH_HOLE) {
            self.tree.root.check_writable()?;
        } else {
            self.charge(bytes_touched(offset, length))?;
        }
        let file = &self.files.get(handle)?.file;
        Ok(fallocate(file, mode, offset, length)?)
    }

    pub(crate) fn set_lock(&mut self, lock: &Lock) -> io::Result<()> {
        let open = self.files.get(lock.handle)?;
        if open.node != lock.owner.node {
            return Err(Errno::BADF.into());
        }
        let tree = &mut self.tree;
        // The same owner may later take a lock for writing, through another handle.
        let reopen = || {
            let for_writing = tree.root.check_writable();
            let file = for_writing.and_then(|()| tree.open(open.node, OFlags::RDWR));
            match file.or_else(|_| tree.open(open.node, open.access)) {
                Ok((file, _)) => Ok(File::from(file)),
                // The file has no name, so the handle's own open file must do.
                Err(_) => open.file.try_clone(),
            }
        };
        self.locks.set(lock, reopen)
    }

    pub(crate) fn send_notices(&mut self, mut stream: &UnixStream) -> io::Result<()> {
        stream.write_all(&self.tree.take_notices())
    }
}

/// The access mode among the flags of an `open`.
pub(crate) fn access_mode(flags: u32) -> io::Result<OFlags> {
    match flags as i32 & libc::O_ACCMODE {
        libc::O_RDONLY => Ok(OFlags::RDONLY),
        libc::O_WRONLY => Ok(OFlags::WRONLY),
        libc::O_RDWR => Ok(OFlags::RDWR),
        _ => Err(Errno::INVAL.into()),
    }
}
