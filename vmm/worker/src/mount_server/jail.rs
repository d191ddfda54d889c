//! Confines a mount's server to its folder, with a mount namespace and with Landlock.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use landlock::{ABI, Access, AccessFs, BitFlags};
use rustix::fs::{CWD, Gid, Mode, OFlags, Uid, fstat, open};
use rustix::mount::{
    MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_change, move_mount,
    open_tree, unmount,
};
use rustix::process::{Resource, chdir, fchdir, geteuid, pivot_root, umask};
use rustix::thread::{UnshareFlags, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use spacelet_mount::Root;

use crate::confine::{drop_privileges, landlock, set_limit};
use crate::sys;

/// Room for the most open files and locks that a guest may have.
const MAX_DESCRIPTORS: u64 = 40_000;
const MAX_MEMORY_BYTES: u64 = 1 << 30;

/// Also names each layer that this host refuses. It fails if the host refuses both.
pub(super) fn enter(folder: OwnedFd, writable: bool) -> io::Result<(Root, Vec<String>)> {
    let mut root = Root {
        folder,
        is_process_root: false,
        writable,
    };
    let mut gaps = Vec::new();
    // A descriptor would keep referring to the old namespace, but the current folder moves along.
    fchdir(&root.folder)?;
    match unshare(root.folder.as_fd()).and_then(|()| mount_current_folder(writable)) {
        Ok(mount) => {
            fchdir(mount)?;
            pivot_root(".", ".")?;
            unmount(".", UnmountFlags::DETACH)?;
            chdir("/")?;
            root.folder = open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            root.is_process_root = true;
        }
        Err(error) => gaps.push(format!("mount namespace: {error}")),
    }
    become_owner(root.folder.as_fd());
    if let Err(error) = landlock(Some((root.folder.as_fd(), allowed_access(writable)))) {
        gaps.push(format!("Landlock: {error}"));
        if !root.is_process_root {
            let gaps = gaps.join(", and ");
            return Err(io::Error::other(format!("this host refuses {gaps}")));
        }
    }
    // The guest's kernel has applied the umask of the guest's process.
    umask(Mode::empty());
    set_limit(Resource::Nofile, MAX_DESCRIPTORS)?;
    set_limit(Resource::As, MAX_MEMORY_BYTES)?;
    drop_privileges()?;
    Ok((root, gaps))
}

/// Root needs no user namespace, and in one it could no longer become the folder's owner.
fn unshare(folder: BorrowedFd<'_>) -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS).or_else(|_| {
        become_owner(folder);
        sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)
    })
}

/// Without its capabilities, root couldn't write to another user's folder. As that user, it also
/// leaves no files there that the user can't change.
fn become_owner(folder: BorrowedFd<'_>) {
    if let Ok(stat) = fstat(folder)
        && geteuid().is_root()
    {
        let uid = Uid::from_raw(stat.st_uid);
        let gid = Gid::from_raw(stat.st_gid);
        // These fail for the root of a container that doesn't know the user.
        let _ = set_thread_groups(&[]);
        let _ = set_thread_res_gid(gid, gid, gid);
        let _ = set_thread_res_uid(uid, uid, uid);
    }
}

/// Makes a mount of the current folder, on which symlinks, devices and programs don't work.
fn mount_current_folder(writable: bool) -> io::Result<OwnedFd> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let mount = open_tree(CWD, ".", flags)?;
    let mut attributes = libc::MOUNT_ATTR_NOSUID
        | libc::MOUNT_ATTR_NODEV
        | libc::MOUNT_ATTR_NOEXEC
        | libc::MOUNT_ATTR_NOSYMFOLLOW;
    if !writable {
        attributes |= libc::MOUNT_ATTR_RDONLY;
    }
    sys::restrict_mounts(mount.as_fd(), attributes)?;
    move_mount(
        &mount,
        "",
        CWD,
        ".",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?;
    Ok(mount)
}

fn allowed_access(writable: bool) -> BitFlags<AccessFs> {
    if !writable {
        return AccessFs::ReadFile | AccessFs::ReadDir;
    }
    let denied = AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
    AccessFs::from_all(ABI::V6) & !denied
}
