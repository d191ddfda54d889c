//! Builds the file tree that the command sees, and makes it the root.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, chown, chroot, fchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::mount::{self, MountFlags};

use crate::emulated::SCRATCH;
use crate::emulated::error::{Context, Error};
use crate::emulated::initramfs::INIT;
use crate::emulated::link::{Link, receive_content};
use crate::emulated::wire::{Copied, Layout, Message, Share, User, share_tag};

const DISK: &str = "/disk";
/// The folders, links and copies that no share supplies.
const SKELETON: &str = "/disk/skeleton";
const NEW_ROOT: &str = "/new";
const SHARE_OPTIONS: &str = "trans=virtio,version=9p2000.L,msize=512000,cache=loose";

/// What must reach the outside when the command has ended.
#[derive(Default)]
pub struct Root {
    shares: Vec<(PathBuf, File)>,
    /// Each writable copy's index, path and time of change.
    copies: Vec<(usize, PathBuf, SystemTime)>,
}

/// Reads the copies' content from `port`.
pub fn enter(layout: &Layout, port: &mut impl Read) -> Result<Root, Error> {
    mount_at(
        "/dev/vda",
        DISK,
        "ext4",
        MountFlags::NOATIME,
        "noinit_itable,discard,no_prefetch_block_bitmaps",
    )?;
    build_skeleton(layout, port)?;
    fs::create_dir(NEW_ROOT).context("make the new root")?;
    let mut root = Root::default();
    let mut shares = layout.shares.iter().enumerate().peekable();
    match shares.next_if(|(_, share)| share.path == "/") {
        Some((index, share)) => root.mount_share(index, share)?,
        None => bind_read_only(SKELETON, NEW_ROOT)?,
    }
    mount_kernel_folders(&layout.user)?;
    for (index, share) in shares {
        root.mount_share(index, share)?;
    }
    for (index, copy) in layout
        .copies
        .iter()
        .enumerate()
        .filter(|(_, copy)| copy.writable)
    {
        bind(under(SKELETON, &copy.path), under(NEW_ROOT, &copy.path))?;
        root.copies
            .push((index, copy.path.clone().into(), UNIX_EPOCH + copy.modified));
    }
    if let Some(binary) = &layout.binary {
        bind_read_only(INIT, under(NEW_ROOT, binary))?;
    }
    switch_root().context("switch to the new root")?;
    Ok(root)
}

impl Root {
    pub fn write_back(self, link: &Link) -> Result<(), Error> {
        for (path, share) in &self.shares {
            rustix::fs::syncfs(share).context(format_args!("write to {path:?}"))?;
        }
        for (index, path, modified) in &self.copies {
            let send = |file: File| {
                if file.metadata()?.modified()? == *modified {
                    return Ok(());
                }
                link.send(&Message::Changed(*index))?;
                link.send_content(file)
            };
            File::open(path)
                .and_then(send)
                .context(format_args!("send back {path:?}"))?;
        }
        Ok(())
    }

    fn mount_share(&mut self, index: usize, share: &Share) -> Result<(), Error> {
        let place = under(NEW_ROOT, &share.path);
        let flags = if share.writable {
            MountFlags::NOATIME
        } else {
            MountFlags::RDONLY
        };
        mount_at(&share_tag(index), &place, "9p", flags, SHARE_OPTIONS)?;
        if share.writable {
            let folder = File::open(place).context(format_args!("open {:?}", share.path))?;
            self.shares.push((share.path.clone().into(), folder));
        }
        Ok(())
    }
}

fn build_skeleton(layout: &Layout, port: &mut impl Read) -> Result<(), Error> {
    mount_new("tmpfs", under(SKELETON, "/dev/shm"), "size=90%")?;
    let binary_folder = layout
        .binary
        .iter()
        .filter_map(|path| Path::new(path).parent());
    let folders = layout.folders.iter().map(Path::new).chain(binary_folder);
    for folder in folders.chain(["/proc", "/sys"].map(Path::new)) {
        fs::create_dir_all(under(SKELETON, folder)).context(format_args!("make {folder:?}"))?;
    }
    for (path, target) in &layout.links {
        symlink(target, under(SKELETON, path)).context(format_args!("make {path:?}"))?;
    }
    if let Some(path) = &layout.binary {
        File::create(under(SKELETON, path)).context(format_args!("make {path:?}"))?;
    }
    for copy in &layout.copies {
        receive_copy(copy, &layout.user, port).context(format_args!("copy {:?}", copy.path))?;
    }
    Ok(())
}

fn receive_copy(copy: &Copied, user: &User, port: &mut impl Read) -> io::Result<()> {
    let file = File::create(under(SKELETON, &copy.path))?;
    receive_content(port, &file)?;
    fchown(&file, Some(user.uid), Some(user.gid))?;
    file.set_permissions(Permissions::from_mode(copy.mode))?;
    file.set_modified(UNIX_EPOCH + copy.modified)
}

fn mount_kernel_folders(user: &User) -> Result<(), Error> {
    let new = |path| under(NEW_ROOT, path);
    mount_new("proc", new("/proc"), "")?;
    mount_new("sysfs", new("/sys"), "")?;
    mount_new("cgroup2", new("/sys/fs/cgroup"), "")?;
    mount_new("devtmpfs", new("/dev"), "")?;
    mount_new("devpts", new("/dev/pts"), "ptmxmode=666")?;
    let scratch = under(DISK, "/scratch");
    for folder in [&scratch, &new(SCRATCH), &new("/dev/shm")] {
        fs::create_dir(folder).context(format_args!("make {folder:?}"))?;
    }
    bind(scratch, new(SCRATCH))?;
    bind(under(SKELETON, "/dev/shm"), new("/dev/shm"))?;
    open_to(user).context("set up /dev and /sys")
}

/// What udev and systemd would do for a user.
fn open_to(user: &User) -> io::Result<()> {
    let new = |path| under(NEW_ROOT, path);
    fs::set_permissions(new("/dev/kvm"), Permissions::from_mode(0o666))?;
    fs::set_permissions(new(SCRATCH), Permissions::from_mode(0o1777))?;
    fs::set_permissions(new("/sys/fs/cgroup"), Permissions::from_mode(0o755))?;
    symlink("/proc/self/fd", new("/dev/fd"))?;
    for (number, name) in ["/dev/stdin", "/dev/stdout", "/dev/stderr"]
        .into_iter()
        .enumerate()
    {
        symlink(format!("/proc/self/fd/{number}"), new(name))?;
    }
    for name in [
        ".",
        "cgroup.procs",
        "cgroup.threads",
        "cgroup.subtree_control",
    ] {
        chown(
            new("/sys/fs/cgroup").join(name),
            Some(user.uid),
            Some(user.gid),
        )?;
    }
    Ok(())
}

/// A process that has only called `chroot` may not create user namespaces.
fn switch_root() -> io::Result<()> {
    std::env::set_current_dir(NEW_ROOT)?;
    mount::mount_move(".", "/")?;
    chroot(".")
}

fn under(root: &str, path: impl AsRef<OsStr>) -> PathBuf {
    let mut joined = std::ffi::OsString::from(root);
    joined.push(path);
    joined.into()
}

/// Mounts a file system that has no device.
pub fn mount_new(kind: &str, place: impl AsRef<Path>, options: &str) -> Result<(), Error> {
    mount_at(kind, place, kind, MountFlags::empty(), options)
}

fn mount_at(
    source: &str,
    place: impl AsRef<Path>,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> Result<(), Error> {
    let place = place.as_ref();
    let attempt = || -> io::Result<()> {
        fs::create_dir_all(place)?;
        Ok(mount::mount(
            source,
            place,
            kind,
            flags,
            CString::new(options)?.as_c_str(),
        )?)
    };
    attempt().context(format_args!("mount {kind} on {place:?}"))
}

fn bind(source: impl AsRef<Path>, place: impl AsRef<Path>) -> Result<(), Error> {
    let place = place.as_ref();
    mount::mount_bind(source.as_ref(), place).context(format_args!("bind {place:?}"))
}

fn bind_read_only(source: &str, place: impl AsRef<Path>) -> Result<(), Error> {
    let place = place.as_ref();
    bind(source, place)?;
    mount::mount_remount(place, MountFlags::BIND | MountFlags::RDONLY, "")
        .context(format_args!("make {place:?} read-only"))
}
