//! From the initramfs to a system in which programs can run.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::sync::Arc;

use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Resource, Rlimit, chdir, setrlimit, umask};

use crate::cgroup::Cgroups;
use crate::error::{Context, Result};
use crate::layer::Upper;
use crate::serve::Guest;
use crate::service::Service;
use crate::{network, profile, run_folder};

/// Source, target, type, flags and options.
struct Mount(
    &'static str,
    &'static str,
    &'static str,
    MountFlags,
    &'static CStr,
);

const DEVICES: MountFlags = MountFlags::NOSUID;
const DATA: MountFlags = DEVICES.union(MountFlags::NODEV);
const KERNEL: MountFlags = DATA.union(MountFlags::NOEXEC);

const DEV: Mount = Mount("devtmpfs", "/dev", "devtmpfs", DEVICES, c"mode=755");

#[rustfmt::skip]
const DISKS: [Mount; 3] = [
    DEV,
    Mount("/dev/vda", "/image", "squashfs", MountFlags::RDONLY, c""),
    // The host finishes each write before it answers, so barriers would add nothing.
    Mount("/dev/vdb", "/disk", "ext4", MountFlags::NOATIME, c"nobarrier,noinit_itable"),
];

const ROOT: Mount = Mount(
    "overlay",
    "/merged",
    "overlay",
    MountFlags::NOATIME,
    c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,xino=off",
);

/// A renamed folder is then copied, so that the upper folder alone tells what has changed.
const BUILD_OPTIONS: &CStr =
    c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=off,xino=off";

#[rustfmt::skip]
const SYSTEM: [Mount; 6] = [
    DEV,
    Mount("proc", "/proc", "proc", KERNEL, c""),
    Mount("sysfs", "/sys", "sysfs", KERNEL, c""),
    Mount("cgroup2", "/sys/fs/cgroup", "cgroup2", KERNEL, c""),
    Mount("devpts", "/dev/pts", "devpts", DEVICES, c"gid=5,mode=620,ptmxmode=666"),
    Mount("tmpfs", "/dev/shm", "tmpfs", DATA, c"mode=1777"),
];

const RUN: Mount = Mount("tmpfs", run_folder::PATH, "tmpfs", DATA, c"mode=755");
/// What a step puts in the rest of `/run` belongs to its layer.
const RUN_IN_A_BUILD: Mount = Mount("tmpfs", "/run/spacelet", "tmpfs", DATA, c"mode=755");

const MESSAGE_QUEUES: Mount = Mount("mqueue", "/dev/mqueue", "mqueue", KERNEL, c"");

const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

impl Mount {
    fn apply(&self) -> Result<()> {
        let &Self(source, target, kind, flags, options) = self;
        make_folder(target)?;
        mount(source, target, kind, flags, options)
            .context(format_args!("mount {source} on {target}"))
    }
}

/// In a build it also gives the source of layers.
pub fn boot() -> Result<(Arc<Guest>, Option<Upper>)> {
    umask(Mode::from_raw_mode(0o022));
    DISKS.iter().try_for_each(Mount::apply)?;
    let is_recovering = fs::exists("/disk/upper").context("read the writable disk")?;
    let upper = switch_root()?;
    furnish()?;
    set_limits()?;
    // It would wake an idle guest twice a second. A caller's own kernel may lack it.
    let _ = fs::write("/proc/sys/vm/compaction_proactiveness", "0");
    // A recovered sandbox has these files already, perhaps with the user's changes.
    if !is_recovering {
        network::write_files()?;
    }
    let relay = network::set_up()?;
    profile::set_up()?;
    let guest = Arc::new(Guest::new(Cgroups::set_up()?, relay.clone())?);
    let service = Service::new(guest.clone());
    relay.pass_calls_to(move |socket| service.accept(socket));
    Ok((guest, upper.map(Upper::new).transpose()?))
}

pub fn make_folder(path: &str) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("make {path}"))
}

/// Moves the merged disks over the initramfs. A mere `chroot` would forbid user namespaces.
fn switch_root() -> Result<Option<File>> {
    make_folder("/disk/upper")?;
    make_folder("/disk/work")?;
    let (mut root, mut upper) = (ROOT, None);
    if profile::is_building() {
        root.4 = BUILD_OPTIONS;
        upper = Some(File::open("/disk/upper").context("open the writable disk")?);
    }
    root.apply()?;
    fs::remove_file("/init").context("empty the initramfs")?;
    chdir(ROOT.1).context("enter the new root")?;
    mount_move(".", "/").context("move the new root")?;
    chroot(".").context("switch to the new root")?;
    Ok(upper)
}

fn furnish() -> Result<()> {
    SYSTEM.iter().try_for_each(Mount::apply)?;
    if profile::is_building() {
        RUN_IN_A_BUILD.apply()?;
    } else {
        let images = File::open(run_folder::PATH);
        RUN.apply()?;
        if let Ok(images) = images {
            run_folder::fill_from(&images).context("copy the image's /run into memory")?;
        }
    }
    // Few programs miss these, so a caller's own kernel may lack them.
    if let Err(error) = MESSAGE_QUEUES.apply() {
        crate::log(error);
    }
    for (link, target) in LINKS {
        symlink(target, link).context(format_args!("make {link}"))?;
    }
    for folder in ["/tmp", "/run/lock"] {
        make_folder(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o1777))
            .context(format_args!("open {folder} to all"))?;
    }
    make_folder("/etc")
}

/// Every program inherits these.
fn set_limits() -> Result<()> {
    let open_files = Rlimit {
        current: Some(16_384),
        maximum: Some(524_288),
    };
    setrlimit(Resource::Nofile, open_files).context("raise the limit on open files")
}
