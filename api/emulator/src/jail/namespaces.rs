//! QEMU's namespaces: no network, and a root that holds only its own files and the shares.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{CWD, FileType, fstat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_change, mount_remount, move_mount, open_tree, unmount,
};
use rustix::process::{chdir, getegid, geteuid, pivot_root};
use rustix::thread::UnshareFlags;

use super::plan::{JailPlan, share_path};
use crate::error::{Context, Error};
use crate::sys;

/// Where the new root is put together. Any folder would do, and this one is sure to exist.
const NEW_ROOT: &str = "/proc";
/// QEMU opens its inherited files through this, and its 9p server sets modes through it.
const OWN_PROCESS: &str = "/proc/self";

/// If a user namespace was needed, returns the overflow group, as which unmapped groups appear.
pub fn enter(plan: &JailPlan, program_files: &[PathBuf]) -> Result<Option<u32>, Error> {
    let namespaces =
        UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    // Root needs no user namespace, and in one it would lose its access to other users' files.
    let unmapped_group = match sys::unshare(namespaces) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let group = enter_user_namespace().context("enter a user namespace")?;
            sys::unshare(namespaces).context("enter the other namespaces")?;
            Some(group)
        }
        outcome => outcome.map(|()| None).context("enter the namespaces")?,
    };
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private).context("make the mounts private")?;
    build_root(plan, clone_mounts(plan, program_files)?).context("build the new root")?;
    switch_root().context("switch to the new root")?;
    Ok(unmapped_group)
}

fn enter_user_namespace() -> io::Result<u32> {
    let uid = geteuid().as_raw();
    let gid = getegid().as_raw();
    sys::unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowgid")?;
    overflow.trim().parse().map_err(io::Error::other)
}

/// Returns detached mounts, each with its path in the new root.
fn clone_mounts(
    plan: &JailPlan,
    program_files: &[PathBuf],
) -> Result<Vec<(OwnedFd, PathBuf)>, Error> {
    let mut mounts = Vec::new();
    for path in program_files.iter().cloned().chain([OWN_PROCESS.into()]) {
        mounts.push((clone_mount(path.as_os_str(), MOUNT_ATTR_RDONLY)?, path));
    }
    for (index, share) in plan.shares.iter().enumerate() {
        let access = if share.writable { 0 } else { MOUNT_ATTR_RDONLY };
        let tree = clone_mount(&share.path, access | MOUNT_ATTR_NOEXEC)?;
        mounts.push((tree, share_path(index)));
    }
    Ok(mounts)
}

fn clone_mount(path: &OsStr, attributes: u64) -> Result<OwnedFd, Error> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, path, flags).context(format_args!("mount {path:?}"))?;
    let attributes = attributes | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
    sys::set_mount_attributes(tree.as_fd(), attributes)
        .context(format_args!("restrict the mount of {path:?}"))?;
    Ok(tree)
}

fn build_root(plan: &JailPlan, mounts: Vec<(OwnedFd, PathBuf)>) -> io::Result<()> {
    mount("root", NEW_ROOT, "tmpfs", MountFlags::empty(), None)?;
    for (tree, path) in mounts {
        let target = in_new_root(&path);
        if FileType::from_raw_mode(fstat(&tree)?.st_mode).is_dir() {
            fs::create_dir_all(&target)?;
        } else {
            fs::create_dir_all(target.parent().unwrap_or(&target))?;
            File::create(&target)?;
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        move_mount(tree, "", CWD, &target, flags)?;
    }
    for (index, share) in plan.shares.iter().enumerate() {
        for folder in &plan.hidden {
            if let Ok(below) = Path::new(folder).strip_prefix(&share.path) {
                let target = in_new_root(&share_path(index)).join(below);
                match mount("hidden", target, "tmpfs", MountFlags::RDONLY, None) {
                    // The server that owned the folder has deleted it meanwhile.
                    Err(rustix::io::Errno::NOENT) => {}
                    mounted => mounted?,
                }
            }
        }
    }
    let read_only = MountFlags::BIND | MountFlags::RDONLY;
    Ok(mount_remount(NEW_ROOT, read_only, "")?)
}

fn in_new_root(path: &Path) -> PathBuf {
    Path::new(NEW_ROOT).join(path.strip_prefix("/").unwrap_or(path))
}

fn switch_root() -> rustix::io::Result<()> {
    chdir(NEW_ROOT)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)
}
