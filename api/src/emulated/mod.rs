//! A machine with a real `/dev/kvm` on QEMU's software CPU, for hosts that have none.
//!
//! [`run`] boots it with our own binary as its first process, the agent, and talks to that over one
//! serial port. `docs/emulated-host.md` describes what a command finds inside.

mod agent;
mod error;
mod initramfs;
mod jail;
mod link;
mod qemu;
mod scratch;
mod session;
mod sys;
mod tsc;
mod view;
mod wire;

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use rustix::fs::{Access, access, fstat};
use rustix::process::{Resource, getrlimit};
use spacelet_vmm::internal::cache::{Cache, Error as BuildError, Progress, Recipe, Tool};

pub use agent::agent_main;
use error::Context;
pub use error::Error;
pub use jail::jail_main;
use qemu::{Machine, Qemu};
pub use sys::is_ignored;
use wire::Start;
pub use wire::{encode_frame, read_frame};

use crate::failure::say;

/// The hidden subcommand, without arguments, for which `main` must call [`agent_main`].
pub const AGENT_COMMAND: &str = "emulated-host-agent";
/// The hidden subcommand, without arguments, for which `main` must call [`jail_main`].
pub const JAIL_COMMAND: &str = "emulated-host-jail";

/// Builds `kernel` and `modules/`. The initramfs is packed from those at each start.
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

const QEMU: Program = Program {
    name: "qemu-system-x86_64",
    package: "qemu-system-x86",
};
const MKE2FS: Program = Program {
    name: "mke2fs",
    package: "e2fsprogs",
};
const CLOCK_VARIABLE: &str = "SPACELET_CLOCK";
/// Under `/dev`, because a mount anywhere else would hide some of this machine's files.
const SCRATCH: &str = "/dev/scratch";
/// The folder of the sockets that lead outside.
const SOCKETS: &str = "/dev/outside";

/// One command, and the machine that it runs on.
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    pub view: View,
    /// Whether the clock advances by 1 ns per instruction.
    pub counted: bool,
    pub memory_mib: u64,
    pub extras: Extras,
    /// Our state folder, which is writable inside at the same path.
    pub state: PathBuf,
    /// Folders within it that [`View::Only`] leaves out, unless it names something in them.
    pub private: Vec<PathBuf>,
    /// Whether a layer of QEMU's jail that this host refuses is an error, rather than a warning.
    pub is_strict: bool,
}

/// What the command gets besides its view.
#[derive(Default)]
pub struct Extras {
    /// Variables to add.
    pub env: Vec<(OsString, OsString)>,
    /// Further folders of our state, which are writable if they exist.
    pub state: Vec<PathBuf>,
    /// A server must save its sandboxes before it ends. So `SIGTERM` and `SIGHUP` act as Ctrl-C
    /// does, and it outlasts its standard streams.
    pub is_server: bool,
    sockets: Vec<(String, UnixStream)>,
}

impl Extras {
    /// Our end of a socket to which the command can [`connect`] once. It must be read promptly,
    /// and ends when the machine does.
    pub fn socket(&mut self, name: &str) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.sockets.push((name.into(), theirs));
        Ok(ours)
    }
}

/// Whether this process runs on the emulated host, with sockets to the one that started it.
pub fn has_sockets() -> bool {
    is_inside() && Path::new(SOCKETS).exists()
}

/// The inner end of [`Extras::socket`].
pub fn connect(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect(Path::new(SOCKETS).join(name))
}

/// What the machine sees of this one.
pub enum View {
    /// Reads all files, writes the current folder, and inherits the whole environment.
    Machine,
    /// Sees the system's folders, our binary, these files or folders, and harmless variables.
    /// A path that doesn't exist is left out, so make an output folder first.
    Only {
        read: Vec<PathBuf>,
        write: Vec<PathBuf>,
    },
}

/// Whether this process runs on the emulated host.
pub fn is_inside() -> bool {
    is_counted() || env::var_os(CLOCK_VARIABLE).is_some_and(|clock| clock == "emulated")
}

/// Whether this process runs on the emulated host, with a clock that counts instructions.
pub fn is_counted() -> bool {
    env::var_os(CLOCK_VARIABLE).is_some_and(|clock| clock == "counted")
}

/// The Debian packages to install before the emulated host can run, besides those of [`RECIPE`].
pub fn missing_packages() -> Vec<&'static str> {
    let missing = [MKE2FS, QEMU]
        .into_iter()
        .filter(|program| program.find().is_none());
    missing.map(|program| program.package).collect()
}

/// Runs the command on our standard streams. Returns its status, or 128 plus a signal's number.
///
/// Exit afterwards: this takes over `SIGINT`, `SIGTERM`, `SIGHUP` and standard input for good.
pub fn run(launch: Launch, cache: &Cache, progress: &dyn Fn(Progress)) -> Result<u8, Error> {
    let programs = QEMU.find().zip(MKE2FS.find());
    let (qemu, mke2fs) = programs.ok_or_else(|| Error::MissingPackages(missing_packages()))?;
    let state = &launch.state;
    fs::create_dir_all(state).context(format_args!("create {state:?}"))?;
    let folder = env::current_dir().context("find the current folder")?;
    let binary = env::current_exe().context("find our own binary")?;
    let mut layout = view::layout(&launch, &folder, &binary)?;
    let built = cache.build(&RECIPE, progress)?;

    let reading = tsc::Reading::now();
    let machine = Machine {
        kernel: File::open(built.path().join("kernel")).context("open the kernel")?,
        initramfs: initramfs::pack(&built.path().join("modules")).context("pack the initramfs")?,
        scratch: scratch::create(&mke2fs, state)
            .context(format_args!("make a scratch disk in {state:?}"))?,
        layout: &layout,
        memory_mib: launch.memory_mib,
        counted: launch.counted,
        tsc_khz: reading.khz_since(),
    };
    let start = describe(&launch, folder);
    let (qemu, port, confinement) = Qemu::start(&qemu, machine)?;
    if !confinement.gaps.is_empty() {
        if launch.is_strict {
            return Err(Error::JailIncomplete(confinement.gaps));
        }
        let gaps = confinement.gaps.join(", and without ");
        say(format_args!("warning: QEMU's jail goes without {gaps}"));
    }
    // The machine's kernel checks access by the groups that QEMU reports, and then ours does too.
    let user = &mut layout.user;
    if user.groups.iter().any(|&group| group != user.gid) {
        user.groups.extend(confinement.unmapped_group);
    }
    let sockets = launch.extras.sockets.into_iter().map(|(_, socket)| socket);
    let is_server = launch.extras.is_server;
    session::run(qemu, port, layout, start, sockets.collect(), is_server)
}

fn describe(launch: &Launch, folder: PathBuf) -> Start {
    let open_files = getrlimit(Resource::Nofile);
    let identity = |file: rustix::fs::Stat| (file.st_dev, file.st_ino);
    Start {
        command: launch.command.clone(),
        env: view::environment(launch),
        folder: folder.into(),
        umask: current_umask().unwrap_or(0o022),
        open_files: (open_files.current, open_files.maximum),
        joined_output: fstat(io::stdout()).map(identity) == fstat(io::stderr()).map(identity),
        wall_time: Duration::ZERO,
        sockets: Vec::from_iter(launch.extras.sockets.iter().map(|(name, _)| name.clone())),
    }
}

/// The system call can't read it without changing it.
fn current_umask() -> Option<u32> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let octal = status
        .lines()
        .find_map(|line| line.strip_prefix("Umask:"))?;
    u32::from_str_radix(octal.trim(), 8).ok()
}

/// A program that every start needs.
struct Program {
    name: &'static str,
    package: &'static str,
}

impl Program {
    /// Debian leaves `sbin` out of an ordinary user's `PATH`.
    fn find(&self) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        let system = ["/usr/bin", "/usr/sbin", "/sbin"].map(PathBuf::from);
        let runs = |file: &Path| file.is_file() && access(file, Access::EXEC_OK).is_ok();
        (env::split_paths(&path).chain(system))
            .map(|folder| folder.join(self.name))
            .find(|file| runs(file))
    }
}
