//! Finds the file behind each node, and tells the guest which of its caches are out of date.

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::{MaybeUninit, take};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{FileType, Mode, OFlags, fstatfs};
use rustix::io::Errno;
use spacelet_protocol::mount::{ROOT_NODE, expire_entry, invalidate_node, new_reply, notice};

use crate::nodes::{MAX_NODES, NodeId, Nodes, Watch};
use crate::root::{Name, Root, Stat, open_beneath};

/// Watches count against a limit that the user's editor and other programs share.
const MAX_WATCHES: usize = 16_384;
/// Of a folder's own size, which grows with the number of its entries.
const PREFETCHED_BYTES_PER_MISS: u64 = 8192;
/// The size of the kernel's queue of events, by default.
const MAX_EVENTS_AT_ONCE: usize = 16_384;
/// The file systems that only this kernel changes, so that inotify sees every change.
const LOCAL_FILE_SYSTEMS: [i64; 9] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::OVERLAYFS_SUPER_MAGIC,
    libc::BCACHEFS_SUPER_MAGIC,
    0x2fc1_2fc1, // ZFS
    0x7371_7368, // SquashFS
];

#[derive(Debug)]
pub(crate) struct Tree {
    pub(crate) root: Root,
    pub(crate) nodes: Nodes,
    /// `None` if the user has too many already.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, NodeId>,
    /// Whether the guest has been asked to forget nodes, since they last were few.
    has_asked_to_forget: bool,
    /// Notices that have yet to be sent.
    notices: Vec<u8>,
}

/// A node and its attributes, as they are given to the guest.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Found {
    pub(crate) id: NodeId,
    pub(crate) stat: Stat,
    /// Whether the guest will be told of changes to its attributes and contents.
    pub(crate) is_cacheable: bool,
}

/// A node's entry in its parent.
#[derive(Debug)]
pub(crate) struct Place {
    pub(crate) folder: OwnedFd,
    pub(crate) name: Name,
    pub(crate) found: Found,
}

impl Tree {
    pub(crate) fn new(root: Root, first_id: NodeId) -> Self {
        Self {
            root,
            nodes: Nodes::new(first_id),
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            watched: HashMap::new(),
            has_asked_to_forget: false,
            notices: Vec::new(),
        }
    }

    /// Opens a folder with `O_PATH`, and starts to watch it. No descriptor is kept from one request
    /// to the next, so a folder that is moved out of the root is out of reach.
    pub(crate) fn open_folder(&mut self, id: NodeId) -> io::Result<OwnedFd> {
        let path = self.nodes.path(id)?;
        let folder = self.root.open_folder(&path).map_err(stale_if_missing)?;
        let identity = Stat::of(&folder)?.identity();
        let node = self.nodes.get_mut(id)?;
        if *node.identity.get_or_insert(identity) != identity {
            return Err(Errno::STALE.into());
        }
        if node.watch == Watch::NotTried {
            let watch = self.add_watch(folder.as_fd(), &path);
            self.set_watch(id, watch)?;
        }
        Ok(folder)
    }

    /// Fails for the root, which has no parent.
    pub(crate) fn place(&mut self, id: NodeId) -> io::Result<Place> {
        let (parent, name) = self.nodes.place(id)?;
        let folder = self.open_folder(parent)?;
        let stat = Stat::at(&folder, &name).map_err(stale_if_missing)?;
        if !self.is_same_file(id, &stat) {
            return Err(Errno::STALE.into());
        }
        let is_cacheable = self.is_watched(parent) && has_one_name(&stat);
        let found = Found {
            id,
            stat,
            is_cacheable,
        };
        Ok(Place {
            folder,
            name,
            found,
        })
    }

    pub(crate) fn is_folder(&self, id: NodeId) -> io::Result<bool> {
        let identity = self.nodes.get(id)?.identity;
        Ok(identity.is_none_or(|identity| identity.is(FileType::Directory)))
    }

    pub(crate) fn is_watched(&self, id: NodeId) -> bool {
        self.nodes.get(id).is_ok_and(|node| node.is_watched())
    }

    pub(crate) fn find(&mut self, id: NodeId) -> io::Result<Found> {
        if !self.is_folder(id)? {
            return Ok(self.place(id)?.found);
        }
        Ok(Found {
            id,
            stat: Stat::of(self.open_folder(id)?)?,
            is_cacheable: self.is_watched(id),
        })
    }

    /// Opens the node's file itself, of whatever kind. `flags` needs `O_PATH` unless the file must
    /// be a regular one.
    pub(crate) fn open(&mut self, id: NodeId, mut flags: OFlags) -> io::Result<(OwnedFd, Found)> {
        let place = self.place(id)?;
        if !flags.contains(OFlags::PATH) {
            // Even opening a FIFO or a device has effects.
            if place.found.stat.kind() != FileType::RegularFile {
                return Err(Errno::ACCESS.into());
            }
            flags |= OFlags::NONBLOCK | OFlags::NOCTTY;
        }
        let path = place.name.as_path();
        let file = open_beneath(place.folder.as_fd(), path, flags, Mode::empty());
        let file = file.map_err(stale_if_missing)?;
        if !self.is_same_file(id, &Stat::of(&file)?) {
            return Err(Errno::STALE.into());
        }
        Ok((file, place.found))
    }

    /// Gives the guest the entry `name` of `folder`, which is the open node `parent`.
    pub(crate) fn look_up(
        &mut self,
        parent: NodeId,
        folder: BorrowedFd<'_>,
        name: &Name,
    ) -> io::Result<Found> {
        let stat = Stat::at(folder, name)?;
        let known = self.nodes.child(parent, name);
        let id = match known.filter(|&id| self.is_same_file(id, &stat)) {
            Some(id) => id,
            None => self.add(parent, folder, name, &stat)?,
        };
        self.nodes.get_mut(id)?.lookups += 1;
        if stat.kind() != FileType::Directory {
            return Ok(Found {
                id,
                stat,
                is_cacheable: self.is_watched(parent) && has_one_name(&stat),
            });
        }
        // A folder's attributes are read again, now that it is watched.
        self.find(id).inspect_err(|_| self.forget(id, 1))
    }

    /// Notes a lookup in a folder. One lookup is usually followed by more, and a listing answers
    /// many in one request. The larger the folder, the more lookups it takes to cause that.
    pub(crate) fn prefetch_if_worthwhile(&mut self, id: NodeId) -> io::Result<()> {
        let Some(misses) = self.nodes.get(id)?.misses else {
            return Ok(());
        };
        let size = Stat::of(self.open_folder(id)?)?.0.stx_size;
        let is_due = misses >= size / PREFETCHED_BYTES_PER_MISS;
        self.nodes.get_mut(id)?.misses = (!is_due).then_some(misses + 1);
        if is_due && self.is_watched(id) {
            let path = self.nodes.path(id)?;
            let body = path.as_os_str().as_encoded_bytes();
            self.notices.extend(new_reply(notice::PREFETCH, 0, body));
        }
        Ok(())
    }

    /// A watched folder that the host has renamed keeps its node, so processes can stay in it.
    fn add(
        &mut self,
        parent: NodeId,
        folder: BorrowedFd<'_>,
        name: &Name,
        stat: &Stat,
    ) -> io::Result<NodeId> {
        let mut watch = None;
        if stat.kind() == FileType::Directory {
            let child = open_beneath(folder, name.as_path(), OFlags::PATH, Mode::empty())?;
            let path = self.nodes.path(parent)?.join(name.as_path());
            watch = self.add_watch(child.as_fd(), &path);
        }
        let previous = watch.and_then(|watch| self.watched.get(&watch).copied());
        let renamed = previous.filter(|&id| self.is_same_file(id, stat) && self.find(id).is_err());
        let id = match renamed {
            Some(id) => id,
            None => self.nodes.add(stat.identity())?,
        };
        self.nodes.set_place(id, parent, name.clone());
        self.set_watch(id, watch)?;
        self.limit_nodes();
        Ok(id)
    }

    pub(crate) fn forget(&mut self, id: NodeId, lookups: u64) {
        for watch in self.nodes.forget(id, lookups) {
            if let (Watch::Active(watch), Some(inotify)) = (watch, &self.inotify) {
                self.watched.remove(&watch);
                let _ = inotify::remove_watch(inotify, watch);
            }
        }
    }

    fn is_same_file(&self, id: NodeId, stat: &Stat) -> bool {
        self.nodes.get(id).is_ok_and(|node| match node.identity {
            Some(identity) => identity == stat.identity(),
            None => stat.kind() == FileType::Directory,
        })
    }

    fn limit_nodes(&mut self) {
        if self.nodes.len() < MAX_NODES / 2 {
            self.has_asked_to_forget = false;
        } else if self.nodes.len() > MAX_NODES * 3 / 4 && !self.has_asked_to_forget {
            self.has_asked_to_forget = true;
            self.notices.extend(new_reply(notice::DROP_CACHES, 0, &[]));
        }
    }

    fn add_watch(&self, folder: BorrowedFd<'_>, path: &Path) -> Option<i32> {
        let inotify = self.inotify.as_ref()?;
        let is_local = LOCAL_FILE_SYSTEMS.contains(&fstatfs(folder).ok()?.f_type);
        if !is_local || self.watched.len() >= MAX_WATCHES {
            return None;
        }
        // Writes through `mmap` cause no event until the file is closed.
        let events = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::ONLYDIR;
        inotify::add_watch(inotify, self.root.safe_path(folder, path), events).ok()
    }

    /// A folder that is mounted in two places has one watch, which stays with its first node.
    fn set_watch(&mut self, id: NodeId, watch: Option<i32>) -> io::Result<()> {
        let watch = watch.filter(|&watch| *self.watched.entry(watch).or_insert(id) == id);
        self.nodes.get_mut(id)?.watch = watch.map_or(Watch::Unavailable, Watch::Active);
        Ok(())
    }

    /// Readable when [`read_events`](Self::read_events) has work.
    pub(crate) fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(OwnedFd::as_fd)
    }

    /// Queues the invalidations for all that has changed so far.
    pub(crate) fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut entries = HashSet::new();
        let mut changed = HashSet::new();
        let mut has_lost_events = false;
        let mut count = 0;
        while (count <= MAX_EVENTS_AT_ONCE || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            count += 1;
            let kind = event.events();
            has_lost_events |= kind.contains(ReadFlags::QUEUE_OVERFLOW);
            let Some(&folder) = self.watched.get(&event.wd()) else {
                continue;
            };
            if kind.contains(ReadFlags::IGNORED) {
                // The folder was deleted, and the next folder may get its inode number.
                self.watched.remove(&event.wd());
                self.nodes.clear_place(folder);
                if let Ok(node) = self.nodes.get_mut(folder) {
                    node.watch = Watch::Unavailable;
                }
            }
            let of_a_file = ReadFlags::MODIFY | ReadFlags::ATTRIB | ReadFlags::CLOSE_WRITE;
            let name = event.file_name().map(Name::from_c_str).and_then(Result::ok);
            if name.is_none() || !kind.intersects(of_a_file) {
                changed.insert(folder);
            }
            if let Some(name) = name {
                changed.extend(self.nodes.child(folder, &name));
                entries.insert((folder, name));
            }
        }
        if has_lost_events {
            return self.invalidate_all();
        }
        // Entries come first. Expiring one waits for a lookup that is under way in its folder, whose
        // node the guest would not know yet.
        let mut is_reachable = HashMap::new();
        let mut has_withheld_names = false;
        for (folder, name) in entries {
            // A watch follows a folder that is moved out, whose new names the guest must not learn.
            let may_tell = self.nodes.child(folder, &name).is_some()
                || *is_reachable
                    .entry(folder)
                    .or_insert_with(|| self.open_folder(folder).is_ok());
            if may_tell {
                self.notices.extend(expire_entry(folder, name.as_bytes()));
            } else {
                has_withheld_names |= self.is_watched(folder);
            }
        }
        if has_withheld_names {
            self.notices.extend(new_reply(notice::DROP_CACHES, 0, &[]));
        }
        self.notices
            .extend(changed.into_iter().flat_map(invalidate_node));
    }

    pub(crate) fn invalidate(&mut self, id: NodeId) {
        self.notices.extend(invalidate_node(id));
    }

    pub(crate) fn invalidate_all(&mut self) {
        self.notices.extend(new_reply(notice::DROP_CACHES, 0, &[]));
        for (id, node) in self.nodes.iter().filter(|&(id, _)| id != ROOT_NODE) {
            if let Some((parent, name)) = &node.place {
                self.notices.extend(expire_entry(*parent, name.as_bytes()));
            }
            self.notices.extend(invalidate_node(id));
        }
        self.invalidate(ROOT_NODE);
    }

    pub(crate) fn take_notices(&mut self) -> Vec<u8> {
        take(&mut self.notices)
    }
}

/// A change through another hard link causes no event in this file's folder.
fn has_one_name(stat: &Stat) -> bool {
    stat.0.stx_nlink == 1
}

/// The error for a node whose path leads nowhere, or through a symlink.
fn stale_if_missing(error: io::Error) -> io::Error {
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Errno::STALE.into(),
        _ => error,
    }
}
