//! From the initramfs to a system in which programs can run.

pub mod containers;
mod run_folder;

use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};

use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Resource, Rlimit, chdir, setrlimit, umask};

use crate::console::log;
use crate::error::{Context, Result};
use crate::files::{RUNTIME_FOLDER, make_folder};
use crate::network;
use crate::user::profile;

/// Source, target, type, flags and options.
struct Mount(
    &'static str,
    &'static str,
    &'static str,
    MountFlags,
    &'static CStr,
);

const DEVICE_FLAGS: MountFlags = MountFlags::NOSUID;
const DATA_FLAGS: MountFlags = DEVICE_FLAGS.union(MountFlags::NODEV);
const PSEUDO_FS_FLAGS: MountFlags = DATA_FLAGS.union(MountFlags::NOEXEC);

const DEV: Mount = Mount("devtmpfs", "/dev", "devtmpfs", DEVICE_FLAGS, c"mode=755");

#[rustfmt::skip]
const DISKS: [Mount; 3] = [
    DEV,
    Mount("/dev/vda", "/image", "squashfs", MountFlags::RDONLY, c""),
    // The host finishes each write before it answers, so barriers would add nothing.
    Mount("/dev/vdb", "/disk", "ext4", MountFlags::NOATIME, c"nobarrier,noinit_itable"),
];

/// What a user's template has changed in its source. Built-in templates have no such disk.
const TOP_DISK: Mount = Mount("/dev/vdc", "/top", "squashfs", MountFlags::RDONLY, c"");

const ROOT: &str = "/merged";
/// With `xino`, everything has one inode number on one device, in `stat` as in a listing. With
/// `index`, a file of the image keeps its number and its hard links when it is changed.
const OVERLAY_OPTIONS: &str = "redirect_dir=on,xino=on,index=on";
/// Without `redirect_dir` and `index`, the upper folder alone holds all changes.
const BUILD_OVERLAY_OPTIONS: &str = "redirect_dir=off,xino=on,index=off";

#[rustfmt::skip]
const SYSTEM: [Mount; 5] = [
    DEV,
    Mount("proc", "/proc", "proc", PSEUDO_FS_FLAGS, c""),
    Mount("sysfs", "/sys", "sysfs", PSEUDO_FS_FLAGS, c""),
    Mount("devpts", "/dev/pts", "devpts", DEVICE_FLAGS, c"gid=5,mode=620,ptmxmode=666"),
    Mount("tmpfs", "/dev/shm", "tmpfs", DATA_FLAGS, c"mode=1777"),
];

const RUN: Mount = Mount("tmpfs", run_folder::PATH, "tmpfs", DATA_FLAGS, c"mode=755");
/// In a build only this part of `/run` is in memory, since a step's files in the rest belong to its
/// layer.
const RUN_IN_A_BUILD: Mount = Mount("tmpfs", RUNTIME_FOLDER, "tmpfs", DATA_FLAGS, c"mode=755");

const MESSAGE_QUEUES: Mount = Mount("mqueue", "/dev/mqueue", "mqueue", PSEUDO_FS_FLAGS, c"");

const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// The devices that udev would open to all users. A custom kernel may lack them.
const PUBLIC_DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

/// Folders of the writable disk, which has no path once the root is switched.
pub struct WritableDisk {
    pub root: File,
    /// In a template's build, the overlay's upper folder, from which layers are made.
    pub upper: Option<File>,
}

impl Mount {
    fn apply(&self) -> Result<()> {
        let &Self(source, target, kind, flags, options) = self;
        make_folder(target)?;
        mount(source, target, kind, flags, options)
            .context(format_args!("mount {source} on {target}"))
    }
}

/// Mounts the file systems and writes the system's files.
pub fn prepare_system() -> Result<WritableDisk> {
    umask(Mode::from_raw_mode(0o022));
    DISKS.iter().try_for_each(Mount::apply)?;
    let is_recovering = fs::exists("/disk/upper").context("read the writable disk")?;
    let root = File::open("/disk").context("open the writable disk")?;
    let upper = switch_root()?;
    populate_root()?;
    set_limits()?;
    // Proactive compaction would wake an idle guest twice a second. A custom kernel may lack the
    // setting.
    let _ = fs::write("/proc/sys/vm/compaction_proactiveness", "0");
    // A recovered sandbox has these files already, perhaps with the user's changes.
    if !is_recovering {
        network::write_files()?;
    }
    Ok(WritableDisk { root, upper })
}

/// Moves the merged disks over the initramfs. A `chroot` alone would forbid user namespaces.
fn switch_root() -> Result<Option<File>> {
    make_folder("/disk/upper")?;
    make_folder("/disk/work")?;
    let mut lower = "/image";
    if fs::exists(TOP_DISK.0).context("look for the template's disk")? {
        TOP_DISK.apply()?;
        lower = "/top:/image";
    }
    let mut options = OVERLAY_OPTIONS;
    let mut upper = None;
    if profile::is_building() {
        options = BUILD_OVERLAY_OPTIONS;
        upper = Some(File::open("/disk/upper").context("open the writable disk")?);
    }
    let options = format!("lowerdir={lower},upperdir=/disk/upper,workdir=/disk/work,{options}");
    let options = CString::new(options).context("merge the disks")?;
    make_folder(ROOT)?;
    mount("overlay", ROOT, "overlay", MountFlags::NOATIME, &*options).context("merge the disks")?;
    fs::remove_file("/init").context("empty the initramfs")?;
    chdir(ROOT).context("enter the new root")?;
    mount_move(".", "/").context("move the new root")?;
    chroot(".").context("switch to the new root")?;
    Ok(upper)
}

fn populate_root() -> Result<()> {
    SYSTEM.iter().try_for_each(Mount::apply)?;
    if profile::is_building() {
        RUN_IN_A_BUILD.apply()?;
    } else {
        let image_folder = File::open(run_folder::PATH);
        RUN.apply()?;
        if let Ok(image_folder) = image_folder {
            run_folder::fill_from(&image_folder).context("copy the image's /run into memory")?;
        }
    }
    // Few programs need message queues, so a custom kernel may lack them.
    MESSAGE_QUEUES.apply().unwrap_or_else(log);
    for (link, target) in LINKS {
        symlink(target, link).context(format_args!("make {link}"))?;
    }
    for device in PUBLIC_DEVICES {
        let _ = fs::set_permissions(device, Permissions::from_mode(0o666));
    }
    for folder in ["/tmp", "/run/lock"] {
        make_folder(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o1777))
            .context(format_args!("open {folder} to all"))?;
    }
    make_folder("/etc")?;
    // The image may have its own. `fusermount` can't unmount without one.
    let _ = symlink("../proc/self/mounts", "/etc/mtab");
    Ok(())
}

/// Every program inherits these limits.
fn set_limits() -> Result<()> {
    let open_files = Rlimit {
        current: Some(16_384),
        maximum: Some(524_288),
    };
    setrlimit(Resource::Nofile, open_files).context("raise the limit on open files")
}
