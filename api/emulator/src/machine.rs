//! Prepares the machine's kernel, disks and files, starts QEMU, and runs the command to its end.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use rustix::fs::{Stat, fstat};
use rustix::process::{Resource, getrlimit};
use spacelet_image::cache::{Cache, Progress, Recipe, Tool};

use crate::error::{Context, Error};
use crate::launch::Launch;
use crate::programs::{MKE2FS, QEMU, missing_packages};
use crate::protocol::Start;
use crate::qemu::{MachineConfig, Qemu};
use crate::session::Session;
use crate::{initramfs, scratch, supervisor, tsc, view};

/// Builds the machine's `kernel` and `modules/`. The initramfs is packed from those at each start.
pub const RECIPE: Recipe = Recipe {
    kind: "emulated-host",
    title: "the emulated host",
    files: &[("build.sh", include_str!("build.sh"))],
    tools: &[
        Tool::program("modprobe", "kmod"),
        Tool::program("xz", "xz-utils"),
        Tool::program("zstd", "zstd"),
    ],
};

/// Runs the command on this process's standard streams. Returns its exit status, or 128 plus a
/// signal's number.
///
/// `on_progress` follows the build of [`RECIPE`], if `cache` lacks it. `on_jail_gaps` gets the layers
/// of QEMU's jail that this host refuses, if there are any.
///
/// Exit afterwards: this takes over `SIGINT`, `SIGTERM`, `SIGHUP` and standard input for good.
pub fn run(
    launch: Launch,
    cache: &Cache,
    on_progress: &dyn Fn(Progress),
    on_jail_gaps: &dyn Fn(&[String]),
) -> Result<u8, Error> {
    let (Some(qemu_path), Some(mke2fs_path)) = (QEMU.find(), MKE2FS.find()) else {
        return Err(Error::MissingPackages(missing_packages()));
    };
    let state = &launch.state_folder;
    fs::create_dir_all(state).context(format_args!("create {state:?}"))?;
    let current_folder = env::current_dir().context("find the current folder")?;
    let binary = env::current_exe().context("find our own binary")?;
    let mut layout = view::layout(&launch, &current_folder, &binary)?;
    let built = cache.build(&RECIPE, on_progress)?;

    // The TSC's rate is measured over the time that the initramfs and the disk take.
    let tsc_reading = tsc::Reading::now();
    let config = MachineConfig {
        kernel: File::open(built.path().join("kernel")).context("open the kernel")?,
        initramfs: initramfs::pack(&built.path().join("modules")).context("pack the initramfs")?,
        scratch_disk: scratch::create(&mke2fs_path, state)
            .context(format_args!("make a scratch disk in {state:?}"))?,
        layout: &layout,
        memory_mib: launch.memory_mib,
        counted: launch.counted,
        tsc_khz: tsc_reading.khz_since(),
    };
    tracing::debug!(qemu = ?qemu_path, launch.memory_mib, launch.counted, "starting the emulated host");
    let (qemu, port, confinement) = Qemu::start(&qemu_path, config)?;
    if !confinement.gaps.is_empty() {
        if launch.strict_jail {
            return Err(Error::JailIncomplete(confinement.gaps));
        }
        on_jail_gaps(&confinement.gaps);
    }
    // In a user namespace, QEMU reports the user's supplementary groups as one overflow group. The
    // machine's kernel checks access against that group before the real kernel checks it again.
    let user = &mut layout.user;
    if user.groups.iter().any(|&group| group != user.gid) {
        user.groups.extend(confinement.unmapped_group);
    }
    let session = Session {
        port,
        layout,
        start: start_message(&launch, current_folder),
        input: launch.input,
        link: launch.link,
    };
    supervisor::run(qemu, session, launch.is_server)
}

fn start_message(launch: &Launch, current_folder: PathBuf) -> Start {
    let open_files = getrlimit(Resource::Nofile);
    let identity = |file: Stat| (file.st_dev, file.st_ino);
    Start {
        command: launch.command.clone(),
        env: view::environment(launch),
        current_folder: current_folder.into(),
        umask: current_umask().unwrap_or(0o022),
        open_files_limit: (open_files.current, open_files.maximum),
        joined_output: fstat(io::stdout()).map(identity) == fstat(io::stderr()).map(identity),
        // It is set when the message is sent.
        wall_time: Duration::ZERO,
        has_link: launch.link.is_some(),
    }
}

/// From `/proc`, since the system call can't read the umask without changing it.
fn current_umask() -> Option<u32> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let octal = status
        .lines()
        .find_map(|line| line.strip_prefix("Umask:"))?;
    u32::from_str_radix(octal.trim(), 8).ok()
}
