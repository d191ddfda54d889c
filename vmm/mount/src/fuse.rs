//! Maps FUSE's requests to the operations of a [`Folder`].

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, LK_FLOCK, stat64, statvfs64};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileLock, FileSystem, OpenOptions, SetattrValid, ZeroCopyReader,
};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RawDirEntry, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
    fsync, readlinkat,
};
use rustix::io::Errno;
use spacelet_protocol::mount::MAX_DATA;

use crate::files::{Handle, OpenFile};
use crate::folder::{Folder, access_mode};
use crate::locks::{Lock, Owner};
use crate::nodes::NodeId;
use crate::root::{Name, Stat, open_beneath};
use crate::sys;
use crate::tree::Found;

/// Changes are announced, so this matters only for the few that inotify doesn't report.
const CACHE_TIME: Duration = Duration::from_secs(600);

pub(crate) struct Fuse {
    folder: Mutex<Folder>,
    /// The user and group that are shown as the owners of every file.
    owner: (u32, u32),
    root_device: u64,
}

impl Fuse {
    pub(crate) fn new(folder: Folder, owner: (u32, u32), root_device: u64) -> Self {
        Self {
            folder: Mutex::new(folder),
            owner,
            root_device,
        }
    }

    pub(crate) fn folder(&self) -> MutexGuard<'_, Folder> {
        self.folder.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The guest sees one device, so the inode numbers of other devices are set apart.
    fn inode_number(&self, device: u64, inode: u64) -> u64 {
        inode ^ (device ^ self.root_device).reverse_bits()
    }

    fn attributes(&self, found: &Found) -> (stat64, Duration) {
        let host = &found.stat.0;
        let mut guest = Entry::default().attr;
        guest.st_ino = self.inode_number(found.stat.device(), host.stx_ino);
        guest.st_mode = host.stx_mode.into();
        guest.st_nlink = host.stx_nlink.into();
        (guest.st_uid, guest.st_gid) = self.owner;
        guest.st_size = host.stx_size as i64;
        guest.st_blocks = host.stx_blocks as i64;
        guest.st_blksize = host.stx_blksize.into();
        guest.st_atime = host.stx_atime.tv_sec;
        guest.st_atime_nsec = host.stx_atime.tv_nsec.into();
        guest.st_mtime = host.stx_mtime.tv_sec;
        guest.st_mtime_nsec = host.stx_mtime.tv_nsec.into();
        guest.st_ctime = host.stx_ctime.tv_sec;
        guest.st_ctime_nsec = host.stx_ctime.tv_nsec.into();
        (guest, cache_time(found.is_cacheable))
    }

    /// With nothing found, the entry says that the name doesn't exist.
    fn entry(&self, folder: &Folder, parent: NodeId, found: Option<Found>) -> Entry {
        let mut entry = Entry {
            entry_timeout: cache_time(folder.tree.is_watched(parent)),
            ..Entry::default()
        };
        if let Some(found) = found {
            entry.inode = found.id;
            (entry.attr, entry.attr_timeout) = self.attributes(&found);
        }
        entry
    }

    fn make(
        &self,
        parent: NodeId,
        name: &CStr,
        make: impl FnOnce(&mut Folder, (NodeId, Name)) -> io::Result<Found>,
    ) -> io::Result<Entry> {
        let folder = &mut self.folder();
        let found = make(folder, (parent, Name::from_c_str(name)?))?;
        Ok(self.entry(folder, parent, Some(found)))
    }

    /// `add` gets each entry with the node that is looked up for it, if `with_nodes` is set.
    fn list(
        &self,
        node: NodeId,
        offset: u64,
        with_nodes: bool,
        add: &mut dyn FnMut(DirEntry, Entry) -> io::Result<usize>,
    ) -> io::Result<()> {
        let Folder { tree, listings, .. } = &mut *self.folder();
        let open = tree.open_folder(node)?;
        let device = Stat::of(&open)?.device();
        tree.nodes.get_mut(node)?.misses = None;
        if !tree.is_watched(node) {
            // The guest caches every listing.
            tree.invalidate(node);
        }
        listings.read(node, open.as_fd(), offset, |listed: &RawDirEntry<'_>| {
            let name = Name::from_c_str(listed.file_name());
            // An entry with no node is looked up when the guest needs it.
            let found = match name {
                Ok(name) if with_nodes => tree.look_up(node, open.as_fd(), &name).ok(),
                _ => None,
            };
            let mut entry = Entry::default();
            if let Some(found) = &found {
                entry.inode = found.id;
                entry.entry_timeout = cache_time(tree.is_watched(node));
                (entry.attr, entry.attr_timeout) = self.attributes(found);
            }
            let listed = DirEntry {
                ino: self.inode_number(device, listed.ino()),
                offset: listed.next_entry_cookie(),
                type_: entry_type(listed.file_type()),
                name: listed.file_name().to_bytes(),
            };
            let added = add(listed, entry).map(|length| length > 0);
            if let Some(found) = found.filter(|_| !matches!(added, Ok(true))) {
                tree.forget(found.id, 1);
            }
            added
        })
    }
}

impl FileSystem for Fuse {
    type Inode = NodeId;
    type Handle = Handle;

    fn lookup(&self, _: &Context, parent: NodeId, name: &CStr) -> io::Result<Entry> {
        let name = Name::from_c_str(name)?;
        let folder = &mut self.folder();
        let open = folder.tree.open_folder(parent)?;
        let found = match folder.tree.look_up(parent, open.as_fd(), &name) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        Ok(self.entry(folder, parent, found))
    }

    fn forget(&self, _: &Context, node: NodeId, lookups: u64) {
        self.folder().tree.forget(node, lookups);
    }

    fn getattr(
        &self,
        _: &Context,
        node: NodeId,
        _: Option<Handle>,
    ) -> io::Result<(stat64, Duration)> {
        Ok(self.attributes(&self.folder().find(node)?))
    }

    /// A change of owner succeeds and does nothing, since tools such as `tar` insist on it.
    fn setattr(
        &self,
        _: &Context,
        node: NodeId,
        wanted: stat64,
        handle: Option<Handle>,
        fields: SetattrValid,
    ) -> io::Result<(stat64, Duration)> {
        let folder = &mut self.folder();
        folder.tree.root.check_writable()?;
        if fields.contains(SetattrValid::SIZE) {
            folder.set_size(node, handle, wanted.st_size as u64)?;
        }
        if fields.contains(SetattrValid::MODE) {
            folder.set_mode(node, wanted.st_mode)?;
        }
        if fields.intersects(SetattrValid::ATIME | SetattrValid::MTIME) {
            folder.set_times(node, &new_times(&wanted, fields))?;
        }
        Ok(self.attributes(&folder.find(node)?))
    }

    fn readlink(&self, _: &Context, node: NodeId) -> io::Result<Vec<u8>> {
        let place = self.folder().tree.place(node)?;
        Ok(readlinkat(&place.folder, place.name.as_path(), [])?.into_bytes())
    }

    fn symlink(
        &self,
        _: &Context,
        target: &CStr,
        parent: NodeId,
        name: &CStr,
    ) -> io::Result<Entry> {
        self.make(parent, name, |folder, entry| {
            folder.make_symlink(entry, target)
        })
    }

    fn mknod(
        &self,
        _: &Context,
        parent: NodeId,
        name: &CStr,
        mode: u32,
        _device: u32,
        _umask: u32,
    ) -> io::Result<Entry> {
        self.make(parent, name, |folder, entry| folder.make_node(entry, mode))
    }

    fn mkdir(
        &self,
        _: &Context,
        parent: NodeId,
        name: &CStr,
        mode: u32,
        _umask: u32,
    ) -> io::Result<Entry> {
        self.make(parent, name, |folder, entry| {
            folder.make_folder(entry, mode)
        })
    }

    fn link(
        &self,
        _: &Context,
        original: NodeId,
        parent: NodeId,
        name: &CStr,
    ) -> io::Result<Entry> {
        self.make(parent, name, |folder, entry| {
            folder.make_link(entry, original)
        })
    }

    fn unlink(&self, _: &Context, parent: NodeId, name: &CStr) -> io::Result<()> {
        let entry = (parent, Name::from_c_str(name)?);
        self.folder().remove(entry, AtFlags::empty())
    }

    fn rmdir(&self, _: &Context, parent: NodeId, name: &CStr) -> io::Result<()> {
        let entry = (parent, Name::from_c_str(name)?);
        self.folder().remove(entry, AtFlags::REMOVEDIR)
    }

    fn rename(
        &self,
        _: &Context,
        old_parent: NodeId,
        old_name: &CStr,
        new_parent: NodeId,
        new_name: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        let old = (old_parent, Name::from_c_str(old_name)?);
        let new = (new_parent, Name::from_c_str(new_name)?);
        self.folder().rename(old, new, flags)
    }

    fn open(
        &self,
        _: &Context,
        node: NodeId,
        flags: u32,
        _: u32,
    ) -> io::Result<(Option<Handle>, OpenOptions, Option<u32>)> {
        let folder = &mut self.folder();
        let (open, found) = folder.open(node, access_mode(flags)?)?;
        let options = open_options(&open, &found);
        Ok((Some(folder.files.add(open)), options, None))
    }

    fn create(
        &self,
        _: &Context,
        parent: NodeId,
        name: &CStr,
        request: CreateIn,
    ) -> io::Result<(Entry, Option<Handle>, OpenOptions, Option<u32>)> {
        let folder = &mut self.folder();
        let entry = (parent, Name::from_c_str(name)?);
        let (open, found) = folder.create(entry, request.flags, request.mode)?;
        let options = open_options(&open, &found);
        let entry = self.entry(folder, parent, Some(found));
        Ok((entry, Some(folder.files.add(open)), options, None))
    }

    fn write(
        &self,
        _: &Context,
        _: NodeId,
        handle: Handle,
        data: &mut dyn ZeroCopyReader,
        size: u32,
        offset: u64,
        _lock_owner: Option<u64>,
        is_writeback: bool,
        flags: u32,
        _: u32,
    ) -> io::Result<usize> {
        let mut bytes = vec![0; MAX_DATA.min(size as usize)];
        data.read_exact(&mut bytes)?;
        let appends = OFlags::from_bits_retain(flags).contains(OFlags::APPEND) && !is_writeback;
        let offset = if appends { None } else { Some(offset) };
        self.folder().write(handle, &bytes, offset)
    }

    fn fallocate(
        &self,
        _: &Context,
        _: NodeId,
        handle: Handle,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        self.folder().allocate(handle, mode, offset, length)
    }

    fn flush(&self, _: &Context, node: NodeId, _: Handle, owner: u64) -> io::Result<()> {
        self.folder().locks.release_owner(Owner {
            node,
            id: owner,
            uses_flock: false,
        });
        Ok(())
    }

    fn release(
        &self,
        _: &Context,
        _: NodeId,
        _flags: u32,
        handle: Handle,
        _flush: bool,
        _releases_flock: bool,
        _lock_owner: Option<u64>,
    ) -> io::Result<()> {
        self.folder().close(handle);
        Ok(())
    }

    fn fsync(&self, _: &Context, _: NodeId, _data_only: bool, handle: Handle) -> io::Result<()> {
        self.folder().files.get(handle)?.file.sync_all()
    }

    fn fsyncdir(&self, _: &Context, node: NodeId, _data_only: bool, _: Handle) -> io::Result<()> {
        let folder = self.folder().tree.open_folder(node)?;
        let flags = OFlags::DIRECTORY;
        let folder = open_beneath(folder.as_fd(), ".".as_ref(), flags, Mode::empty())?;
        Ok(fsync(folder)?)
    }

    fn statfs(&self, _: &Context, _: NodeId) -> io::Result<statvfs64> {
        sys::statvfs(self.folder().tree.root.folder.as_fd())
    }

    /// After `ENOSYS`, the guest's kernel opens folders without asking, and caches their listings.
    fn opendir(&self, _: &Context, _: NodeId, _: u32) -> io::Result<(Option<Handle>, OpenOptions)> {
        Err(Errno::NOSYS.into())
    }

    fn readdir(
        &self,
        _: &Context,
        node: NodeId,
        _: Handle,
        _size: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> io::Result<usize>,
    ) -> io::Result<()> {
        self.list(node, offset, false, &mut |listed, _| add(listed))
    }

    fn readdirplus(
        &self,
        _: &Context,
        node: NodeId,
        _: Handle,
        _size: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry, Entry) -> io::Result<usize>,
    ) -> io::Result<()> {
        self.list(node, offset, true, add)
    }

    fn getlk(
        &self,
        _: &Context,
        node: NodeId,
        handle: Handle,
        owner: u64,
        wanted: FileLock,
        flags: u32,
    ) -> io::Result<FileLock> {
        let folder = self.folder();
        let lock = new_lock(node, handle, owner, wanted, flags);
        let file = &folder.files.get(handle)?.file;
        let (kind, range) = folder.locks.find_conflict(&lock, file)?;
        Ok(FileLock {
            start: *range.start(),
            end: *range.end(),
            lock_type: kind as u32,
            pid: 0,
        })
    }
}

pub(crate) fn new_lock(
    node: NodeId,
    handle: Handle,
    owner: u64,
    lock: FileLock,
    flags: u32,
) -> Lock {
    Lock {
        handle,
        owner: Owner {
            node,
            id: owner,
            uses_flock: flags & LK_FLOCK != 0,
        },
        kind: lock.lock_type as i32,
        range: lock.start..=lock.end,
    }
}

fn cache_time(is_cacheable: bool) -> Duration {
    if is_cacheable {
        CACHE_TIME
    } else {
        Duration::ZERO
    }
}

fn open_options(open: &OpenFile, found: &Found) -> OpenOptions {
    let mut options = OpenOptions::empty();
    options.set(OpenOptions::KEEP_CACHE, found.is_cacheable);
    // A reader's locks are released when the last descriptor of its open file is closed.
    options.set(sys::NO_FLUSH, open.access == OFlags::RDONLY);
    options
}

/// The `d_type` of a folder's entry.
fn entry_type(kind: FileType) -> u32 {
    match kind {
        FileType::Unknown => libc::DT_UNKNOWN.into(),
        kind => kind.as_raw_mode() >> 12,
    }
}

fn new_times(wanted: &stat64, fields: SetattrValid) -> Timestamps {
    let time = |given, now, tv_sec, nanos| {
        let tv_nsec = if fields.contains(now) {
            UTIME_NOW
        } else if fields.contains(given) {
            nanos
        } else {
            UTIME_OMIT
        };
        Timespec { tv_sec, tv_nsec }
    };
    Timestamps {
        last_access: time(
            SetattrValid::ATIME,
            SetattrValid::ATIME_NOW,
            wanted.st_atime,
            wanted.st_atime_nsec,
        ),
        last_modification: time(
            SetattrValid::MTIME,
            SetattrValid::MTIME_NOW,
            wanted.st_mtime,
            wanted.st_mtime_nsec,
        ),
    }
}
