//! Creates, removes, renames and alters the folder's entries.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, Timestamps, chmod, fchmod, ftruncate, futimens,
    linkat, mkdirat, mknodat, renameat_with, symlinkat, unlinkat, utimensat,
};
use rustix::io::Errno;
use spacelet_protocol::mount::ROOT_NODE;

use crate::files::{Handle, OpenFile};
use crate::folder::{Folder, access_mode};
use crate::nodes::NodeId;
use crate::quota::BLOCK_BYTES;
use crate::root::{Name, Stat, open_beneath};
use crate::tree::Found;

/// A parent and a name in it.
pub(crate) type Entry = (NodeId, Name);

/// A program with one of these bits would run with the rights of the host's user, whoever starts it.
const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

impl Folder {
    pub(crate) fn make_folder(&mut self, entry: Entry, mode: u32) -> io::Result<Found> {
        let mode = safe_mode(mode, FileType::Directory);
        self.make(entry, |folder, name| mkdirat(folder, name.as_path(), mode))
    }

    pub(crate) fn make_symlink(&mut self, entry: Entry, target: &CStr) -> io::Result<Found> {
        self.make(entry, |folder, name| {
            symlinkat(target, folder, name.as_path())
        })
    }

    /// A FIFO or a socket is only a name on the host: the guest's kernel connects its own users.
    pub(crate) fn make_node(&mut self, entry: Entry, mode: u32) -> io::Result<Found> {
        let kind = FileType::from_raw_mode(mode);
        if ![FileType::RegularFile, FileType::Fifo, FileType::Socket].contains(&kind) {
            return Err(Errno::PERM.into());
        }
        self.make(entry, |folder, name| {
            mknodat(folder, name.as_path(), kind, safe_mode(mode, kind), 0)
        })
    }

    pub(crate) fn make_link(&mut self, entry: Entry, original: NodeId) -> io::Result<Found> {
        let place = self.tree.place(original)?;
        let stat = place.found.stat;
        let is_device = [FileType::CharacterDevice, FileType::BlockDevice].contains(&stat.kind());
        if is_device || stat.mode().intersects(SET_ID) {
            return Err(Errno::PERM.into());
        }
        let found = self.make(entry, |folder, name| {
            let old_name = place.name.as_path();
            let flags = AtFlags::empty();
            linkat(&place.folder, old_name, folder, name.as_path(), flags)
        })?;
        // The original can't stay cached, now that it has a second name.
        self.tree.invalidate(original);
        Ok(found)
    }

    fn make(
        &mut self,
        (parent, name): Entry,
        make: impl FnOnce(BorrowedFd<'_>, &Name) -> rustix::io::Result<()>,
    ) -> io::Result<Found> {
        self.charge(BLOCK_BYTES)?;
        let folder = self.tree.open_folder(parent)?;
        make(folder.as_fd(), &name)?;
        self.tree.look_up(parent, folder.as_fd(), &name)
    }

    pub(crate) fn create(
        &mut self,
        (parent, name): Entry,
        flags: u32,
        mode: u32,
    ) -> io::Result<(OpenFile, Found)> {
        let access = access_mode(flags)?;
        let flags = OFlags::from_bits_retain(flags);
        self.files.check_room()?;
        self.charge(BLOCK_BYTES)?;
        let folder = self.tree.open_folder(parent)?;
        let mode = safe_mode(mode, FileType::RegularFile);
        let exclusive = access | OFlags::CREATE | OFlags::EXCL;
        let created = match open_beneath(folder.as_fd(), name.as_path(), exclusive, mode) {
            Ok(file) => Some(file),
            // Someone else has made it since the guest looked.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                if flags.contains(OFlags::EXCL) {
                    return Err(error);
                }
                None
            }
            Err(error) => return Err(error),
        };
        let found = self.tree.look_up(parent, folder.as_fd(), &name)?;
        let node = found.id;
        let opened = match created {
            Some(file) => {
                let file = file.into();
                Ok((OpenFile { file, node, access }, found))
            }
            None => self.open_existing(node, access, flags.contains(OFlags::TRUNC)),
        };
        opened.inspect_err(|_| self.tree.forget(node, 1))
    }

    fn open_existing(
        &mut self,
        node: NodeId,
        access: OFlags,
        truncate: bool,
    ) -> io::Result<(OpenFile, Found)> {
        let (open, _) = self.open(node, access)?;
        if truncate {
            open.file.set_len(0)?;
        }
        Ok((open, self.find(node)?))
    }

    pub(crate) fn remove(&mut self, (parent, name): Entry, flags: AtFlags) -> io::Result<()> {
        self.tree.root.check_writable()?;
        unlinkat(self.tree.open_folder(parent)?, name.as_path(), flags)?;
        if let Some(removed) = self.tree.nodes.child(parent, &name) {
            self.tree.nodes.clear_place(removed);
        }
        Ok(())
    }

    pub(crate) fn rename(&mut self, old: Entry, new: Entry, flags: u32) -> io::Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        // A whiteout is a device file.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL.into());
        }
        self.tree.root.check_writable()?;
        let (old_parent, old_name) = old;
        let (new_parent, new_name) = new;
        renameat_with(
            self.tree.open_folder(old_parent)?,
            old_name.as_path(),
            self.tree.open_folder(new_parent)?,
            new_name.as_path(),
            flags,
        )?;
        let nodes = &mut self.tree.nodes;
        let moved = nodes.child(old_parent, &old_name);
        let replaced = nodes.child(new_parent, &new_name);
        if let Some(replaced) = replaced {
            nodes.clear_place(replaced);
        }
        if let Some(moved) = moved {
            nodes.set_place(moved, new_parent, new_name);
        }
        if let Some(replaced) = replaced.filter(|_| flags.contains(RenameFlags::EXCHANGE)) {
            nodes.set_place(replaced, old_parent, old_name);
        }
        Ok(())
    }

    pub(crate) fn set_mode(&mut self, node: NodeId, mut mode: u32) -> io::Result<()> {
        self.tree.root.check_writable()?;
        if node == ROOT_NODE {
            // Without it no request would work, not even one that gives it back.
            mode |= Mode::XUSR.bits();
        }
        if let Some(file) = self.files.any_of(node) {
            return Ok(fchmod(file, safe_mode(mode, FileType::RegularFile))?);
        }
        let (file, kind) = if self.tree.is_folder(node)? {
            (self.tree.open_folder(node)?, FileType::Directory)
        } else {
            let (file, found) = self.tree.open(node, OFlags::PATH)?;
            (file, found.stat.kind())
        };
        if let FileType::Symlink | FileType::CharacterDevice | FileType::BlockDevice = kind {
            return Err(Errno::PERM.into());
        }
        let path = self.tree.nodes.path(node)?;
        let mut path = self.tree.root.safe_path(file.as_fd(), &path);
        if kind == FileType::Directory {
            // With a final slash, the mode can't reach a program that has taken the folder's name.
            path.push("");
        }
        Ok(chmod(path, safe_mode(mode, kind))?)
    }

    pub(crate) fn set_size(
        &mut self,
        node: NodeId,
        handle: Option<Handle>,
        size: u64,
    ) -> io::Result<()> {
        self.tree.root.check_writable()?;
        match handle {
            Some(handle) => ftruncate(&self.files.get(handle)?.file, size)?,
            None => ftruncate(self.tree.open(node, OFlags::WRONLY)?.0, size)?,
        }
        Ok(())
    }

    pub(crate) fn set_times(&mut self, node: NodeId, times: &Timestamps) -> io::Result<()> {
        self.tree.root.check_writable()?;
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        if let Some(file) = self.files.any_of(node) {
            futimens(file, times)?;
        } else if self.tree.is_folder(node)? {
            utimensat(self.tree.open_folder(node)?, ".", times, flags)?;
        } else {
            let place = self.tree.place(node)?;
            utimensat(&place.folder, place.name.as_path(), times, flags)?;
            // A symlink's time is part of its identity.
            let stat = Stat::at(&place.folder, &place.name)?;
            if stat.0.stx_ino == place.found.stat.0.stx_ino {
                self.tree.nodes.get_mut(node)?.identity = Some(stat.identity());
            }
        }
        Ok(())
    }
}

/// On a folder, the set-group-id bit only chooses the group of new entries.
fn safe_mode(mode: u32, kind: FileType) -> Mode {
    let mode = Mode::from_raw_mode(mode);
    if kind == FileType::Directory {
        mode - Mode::SUID
    } else {
        mode - SET_ID
    }
}
