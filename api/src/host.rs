//! Chooses between this machine's KVM and the emulated host, and runs a command on the latter.

use std::time::Duration;
use std::{env, iter};

use spacelet_emulator::Launch;
use spacelet_vmm::host::{Clock, checked_hypervisor};
use spacelet_vmm::{Error, Home, Hypervisor, Program};

use crate::console::say;
use crate::failure::{Context, Failure, Result};
use crate::{jail, progress};

const EMULATE_VARIABLE: &str = "SPACELET_EMULATE";
/// For the emulated host's own kernel and page cache, on top of what its guests may use.
const EMULATED_HOST_OVERHEAD_MIB: u64 = 1024;
/// A program's default timeout on the emulated host, where code runs some twenty times slower.
const EMULATED_TIMEOUT: Duration = Duration::from_secs(600);
/// Where in the state folder servers keep their keys and sandboxes.
const SERVER_FOLDERS: [&str; 2] = ["server", "private"];

/// Where VMs can run.
pub enum Host {
    /// In this process's own KVM. That includes a process that is on the emulated host already.
    Native,
    Emulated(EmulatedHost),
}

pub struct EmulatedHost {
    /// Why this machine's KVM isn't used.
    pub reason: String,
    /// Whether the clock is to count instructions.
    pub counted: bool,
    /// Set this to leave out the notice that the emulated host is used.
    pub quiet: bool,
}

pub fn choose() -> Result<Host> {
    if spacelet_emulator::is_inside() {
        return Ok(Host::Native);
    }
    let checked = use_kvm(|| Hypervisor::open()?.check())?;
    Ok(checked.map_or_else(Host::Emulated, |()| Host::Native))
}

/// As [`choose`], for a command that starts one VM and ends. The inner `Ok` is this process's KVM.
pub fn choose_for_one_vm() -> Result<Result<Hypervisor, EmulatedHost>> {
    let home = Home::from_env()?;
    if spacelet_emulator::is_inside() {
        return Ok(Ok(checked_hypervisor(&home)?));
    }
    use_kvm(|| checked_hypervisor(&home))
}

/// Calls `open` unless the user asks for the emulated host. The inner `Err` is that host, if it is
/// to be used.
fn use_kvm<T>(open: impl FnOnce() -> Result<T, Error>) -> Result<Result<T, EmulatedHost>> {
    let setting = env::var_os(EMULATE_VARIABLE).unwrap_or_default();
    let may_emulate = match setting.to_str() {
        Some("" | "auto") => true,
        Some("never") => false,
        Some("always") => {
            return Ok(Err(EmulatedHost::new(format!(
                "{EMULATE_VARIABLE} is always"
            ))));
        }
        _ => {
            return Err(Failure::usage(format!(
                "{EMULATE_VARIABLE} is {setting:?}, but must be auto, never or always"
            )));
        }
    };
    match open() {
        Ok(opened) => Ok(Ok(opened)),
        Err(Error::KvmUnusable { why, .. }) if may_emulate => Ok(Err(EmulatedHost::new(why))),
        Err(Error::KvmUnusable { why, .. }) => Err(Failure::internal(format!(
            "{why}, and {EMULATE_VARIABLE} is never; turn on hardware virtualization, or unset that"
        ))),
        Err(other) => Err(other.into()),
    }
}

/// The kind of time that this process measures.
pub fn clock() -> Clock {
    if spacelet_emulator::is_counted() {
        Clock::Counted
    } else if spacelet_emulator::is_inside() {
        Clock::Emulated
    } else {
        Clock::Native
    }
}

/// The timeout of a program that is given none.
pub fn default_timeout() -> Duration {
    if spacelet_emulator::is_inside() {
        EMULATED_TIMEOUT
    } else {
        Program::DEFAULT_TIMEOUT
    }
}

/// A launch of this same command line on the emulated host, with `guest_memory` bytes for its VMs.
///
/// It sees the system's folders, the state folder and the user's templates. The caller adds the rest.
pub fn relaunch(guest_memory: u64) -> Result<Launch> {
    let binary = env::current_exe().context("find our own binary")?;
    let home = Home::from_env()?;
    // A folder that doesn't exist isn't shared, and could not be made from inside.
    _ = spacelet_store::create_private_folder(home.templates());
    let mut variables = home.as_variables();
    variables.extend(
        env::vars_os().filter(|(name, _)| jail::VARIABLES.iter().any(|known| name == known)),
    );
    Ok(Launch {
        command: iter::once(binary.into())
            .chain(env::args_os().skip(1))
            .collect(),
        env: variables,
        writable: vec![home.templates().into()],
        state_folder: home.folder().into(),
        private_folders: SERVER_FOLDERS.map(|name| home.folder().join(name)).into(),
        memory_mib: (guest_memory >> 20) + EMULATED_HOST_OVERHEAD_MIB,
        strict_jail: jail::from_env()?.strict,
        ..Launch::default()
    })
}

impl EmulatedHost {
    pub fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            counted: false,
            quiet: false,
        }
    }

    pub fn announce(&self) {
        say(format_args!(
            "using the emulated host, which is slow and no security boundary: {}",
            self.reason
        ));
    }

    /// Boots the emulated host, runs `launch` on it, and returns the exit status.
    pub fn run(&self, mut launch: Launch) -> Result<u8> {
        if !self.quiet {
            self.announce();
        }
        launch.counted = self.counted;
        let warn = |gaps: &[String]| {
            say(format_args!(
                "warning: QEMU's jail goes without {}",
                gaps.join(", and without ")
            ));
        };
        let cache = Home::from_env()?.cache();
        spacelet_emulator::run(launch, &cache, &progress::reporter(), &warn)
            .map_err(Failure::internal)
    }
}
