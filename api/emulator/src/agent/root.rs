//! Builds the file tree that the command sees, and makes it the root.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, chroot, fchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::mount::{self, MountFlags};

use crate::error::{Context, Error};
use crate::frame::write_frame;
use crate::initramfs::INIT;
use crate::inside::SCRATCH_FOLDER;
use crate::mux::BlockingChannel;
use crate::protocol::{
    AgentMessage, CopiedFile, Layout, Share, User, receive_file, send_file, share_tag,
};

const DISK: &str = "/disk";
/// Holds the folders, symbolic links and copies that no share supplies.
const SKELETON: &str = "/disk/skeleton";
const NEW_ROOT: &str = "/new";
const SHARE_OPTIONS: &str = "trans=virtio,version=9p2000.L,msize=512000,cache=loose";

/// The shares and copies whose changes must reach the real machine when the command has ended.
#[derive(Default)]
pub struct WritableFiles {
    shares: Vec<(PathBuf, File)>,
    /// Each writable copy's index, path and original modification time.
    copies: Vec<(usize, PathBuf, SystemTime)>,
}

/// Reads the copies' content from `control`.
pub fn enter(layout: &Layout, control: &mut BlockingChannel) -> Result<WritableFiles, Error> {
    mount_at(
        "/dev/vda",
        Path::new(DISK),
        "ext4",
        MountFlags::NOATIME,
        "noinit_itable,discard,no_prefetch_block_bitmaps",
    )?;
    build_skeleton(layout, control)?;
    fs::create_dir(NEW_ROOT).context("make the new root")?;
    let mut writable = WritableFiles::default();
    let mut shares = layout.shares.iter().enumerate().peekable();
    match shares.next_if(|(_, share)| share.path == "/") {
        Some((index, share)) => writable.mount_share(index, share)?,
        None => bind_read_only(SKELETON, Path::new(NEW_ROOT))?,
    }
    mount_kernel_folders(&layout.user)?;
    for (index, share) in shares {
        writable.mount_share(index, share)?;
    }
    for (index, copy) in layout
        .copies
        .iter()
        .enumerate()
        .filter(|(_, copy)| copy.writable)
    {
        bind(under(SKELETON, &copy.path), &in_root(&copy.path))?;
        writable
            .copies
            .push((index, copy.path.clone().into(), UNIX_EPOCH + copy.modified));
    }
    if let Some(binary) = &layout.binary {
        bind_read_only(INIT, &in_root(binary))?;
    }
    switch_root().context("switch to the new root")?;
    Ok(writable)
}

impl WritableFiles {
    pub fn write_back(self, control: &mut BlockingChannel) -> Result<(), Error> {
        for (path, share) in &self.shares {
            rustix::fs::syncfs(share).context(format_args!("write to {path:?}"))?;
        }
        for (index, path, modified) in &self.copies {
            let send = |file: File| {
                if file.metadata()?.modified()? == *modified {
                    return Ok(());
                }
                write_frame(&mut *control, &AgentMessage::FileChanged(*index))?;
                send_file(control, &file)
            };
            File::open(path)
                .and_then(send)
                .context(format_args!("send back {path:?}"))?;
        }
        Ok(())
    }

    fn mount_share(&mut self, index: usize, share: &Share) -> Result<(), Error> {
        let target = in_root(&share.path);
        let flags = if share.writable {
            MountFlags::NOATIME
        } else {
            MountFlags::RDONLY
        };
        mount_at(&share_tag(index), &target, "9p", flags, SHARE_OPTIONS)?;
        if share.writable {
            let folder = File::open(target).context(format_args!("open {:?}", share.path))?;
            self.shares.push((share.path.clone().into(), folder));
        }
        Ok(())
    }
}

fn build_skeleton(layout: &Layout, control: &mut BlockingChannel) -> Result<(), Error> {
    mount_virtual("tmpfs", under(SKELETON, "/dev/shm"), "size=90%")?;
    let binary_folder = layout
        .binary
        .iter()
        .filter_map(|path| Path::new(path).parent());
    let folders = layout.folders.iter().map(Path::new).chain(binary_folder);
    for folder in folders.chain(["/proc", "/sys"].map(Path::new)) {
        fs::create_dir_all(under(SKELETON, folder)).context(format_args!("make {folder:?}"))?;
    }
    for (path, target) in &layout.symlinks {
        symlink(target, under(SKELETON, path)).context(format_args!("make {path:?}"))?;
    }
    if let Some(path) = &layout.binary {
        File::create(under(SKELETON, path)).context(format_args!("make {path:?}"))?;
    }
    for copy in &layout.copies {
        receive_copy(copy, &layout.user, control).context(format_args!("copy {:?}", copy.path))?;
    }
    Ok(())
}

fn receive_copy(copy: &CopiedFile, user: &User, control: &mut BlockingChannel) -> io::Result<()> {
    let file = File::create(under(SKELETON, &copy.path))?;
    receive_file(control, &file)?;
    fchown(&file, Some(user.uid), Some(user.gid))?;
    file.set_permissions(Permissions::from_mode(copy.mode))?;
    file.set_modified(UNIX_EPOCH + copy.modified)
}

fn mount_kernel_folders(user: &User) -> Result<(), Error> {
    mount_virtual("proc", in_root("/proc"), "")?;
    mount_virtual("sysfs", in_root("/sys"), "")?;
    mount_virtual("cgroup2", in_root("/sys/fs/cgroup"), "")?;
    // The running kernel, which stands in where Debian's is not to be had, may lack tracing.
    let owner = format!("uid={},gid={}", user.uid, user.gid);
    _ = mount_virtual("tracefs", in_root("/sys/kernel/tracing"), &owner);
    mount_virtual("devtmpfs", in_root("/dev"), "")?;
    mount_virtual("devpts", in_root("/dev/pts"), "ptmxmode=666")?;
    let scratch = under(DISK, "/scratch");
    for folder in [&scratch, &in_root(SCRATCH_FOLDER), &in_root("/dev/shm")] {
        fs::create_dir(folder).context(format_args!("make {folder:?}"))?;
    }
    bind(scratch, &in_root(SCRATCH_FOLDER))?;
    bind(under(SKELETON, "/dev/shm"), &in_root("/dev/shm"))?;
    set_up_dev_and_sys(user).context("set up /dev and /sys")
}

/// Sets up the permissions and links in `/dev` and `/sys` that udev and systemd would.
fn set_up_dev_and_sys(user: &User) -> io::Result<()> {
    fs::set_permissions(in_root("/dev/kvm"), Permissions::from_mode(0o666))?;
    fs::set_permissions(in_root(SCRATCH_FOLDER), Permissions::from_mode(0o1777))?;
    fs::set_permissions(in_root("/sys/fs/cgroup"), Permissions::from_mode(0o755))?;
    symlink("/proc/self/fd", in_root("/dev/fd"))?;
    for (number, name) in ["/dev/stdin", "/dev/stdout", "/dev/stderr"]
        .into_iter()
        .enumerate()
    {
        symlink(format!("/proc/self/fd/{number}"), in_root(name))?;
    }
    for name in [
        ".",
        "cgroup.procs",
        "cgroup.threads",
        "cgroup.subtree_control",
    ] {
        chown(
            in_root("/sys/fs/cgroup").join(name),
            Some(user.uid),
            Some(user.gid),
        )?;
    }
    Ok(())
}

/// Moves the mount too, because a process that has only called `chroot` may not create user namespaces.
fn switch_root() -> io::Result<()> {
    std::env::set_current_dir(NEW_ROOT)?;
    mount::mount_move(".", "/")?;
    chroot(".")
}

fn in_root(path: impl AsRef<OsStr>) -> PathBuf {
    under(NEW_ROOT, path)
}

/// `path` is absolute, so `Path::join` would discard `root`.
fn under(root: &str, path: impl AsRef<OsStr>) -> PathBuf {
    let mut joined = std::ffi::OsString::from(root);
    joined.push(path);
    joined.into()
}

/// Mounts a file system that has no device.
pub fn mount_virtual(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<(), Error> {
    mount_at(kind, target.as_ref(), kind, MountFlags::empty(), options)
}

fn mount_at(
    source: &str,
    target: &Path,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> Result<(), Error> {
    let attempt = || -> io::Result<()> {
        fs::create_dir_all(target)?;
        Ok(mount::mount(
            source,
            target,
            kind,
            flags,
            CString::new(options)?.as_c_str(),
        )?)
    };
    attempt().context(format_args!("mount {kind} on {target:?}"))
}

fn bind(source: impl AsRef<Path>, target: &Path) -> Result<(), Error> {
    mount::mount_bind(source.as_ref(), target).context(format_args!("bind {target:?}"))
}

fn bind_read_only(source: &str, target: &Path) -> Result<(), Error> {
    bind(source, target)?;
    mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")
        .context(format_args!("make {target:?} read-only"))
}
