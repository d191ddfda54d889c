//! Chooses between this machine's KVM and the emulated host.

use std::ffi::OsString;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use spacelet_benches::Clock;
use spacelet_vmm::internal::Home;
use spacelet_vmm::{Error, Hypervisor, Program};

use crate::emulated::{self, Extras, Launch, View};
use crate::failure::{Failure, Result, say};
use crate::{jail, progress};

const SETTING: &str = "SPACELET_EMULATE";
/// For the emulated host's own kernel and page cache, on top of what its guests may use.
const HOST_MEMORY_MIB: u64 = 1024;
/// Code runs some twenty times slower there.
const EMULATED_TIMEOUT: Duration = Duration::from_secs(600);

/// Where in the state folder servers keep their keys and sandboxes.
const SERVER_FOLDERS: [&str; 2] = ["server", "private"];

/// Where VMs can run.
pub enum Host {
    Here,
    Emulated(Emulation),
}

pub struct Emulation {
    /// Why this machine's KVM isn't used.
    pub why: String,
    pub counted: bool,
    pub extras: Extras,
    pub is_announced: bool,
}

pub fn choose() -> Result<Host> {
    let setting = env::var_os(SETTING).unwrap_or_default();
    let may_emulate = match setting.to_str() {
        _ if emulated::is_inside() => return Ok(Host::Here),
        Some("" | "auto") => true,
        Some("never") => false,
        Some("always") => {
            return Ok(Host::Emulated(Emulation::because(format!(
                "{SETTING} is always"
            ))));
        }
        _ => {
            return Err(Failure::usage(format!(
                "{SETTING} is {setting:?}, but must be auto, never or always"
            )));
        }
    };
    match Hypervisor::open().and_then(|hypervisor| hypervisor.check()) {
        Ok(()) => Ok(Host::Here),
        Err(Error::KvmUnusable { why, .. }) if may_emulate => {
            Ok(Host::Emulated(Emulation::because(why)))
        }
        Err(Error::KvmUnusable { why, .. }) => Err(Failure::ours(format!(
            "{why}, and {SETTING} is never; turn on hardware virtualization, or unset that"
        ))),
        Err(other) => Err(other.into()),
    }
}

/// The kind of time that this process measures.
pub fn clock() -> Clock {
    match (emulated::is_counted(), emulated::is_inside()) {
        (true, _) => Clock::Counted,
        (_, true) => Clock::Emulated,
        _ => Clock::Native,
    }
}

/// The same, for reports.
pub fn report_clock() -> spacelet_server::report::Clock {
    use spacelet_server::report::Clock as Reported;
    match clock() {
        Clock::Native => Reported::Native,
        Clock::Counted => Reported::Counted,
        Clock::Emulated => Reported::Emulated,
    }
}

/// For a program that is given none.
pub fn default_timeout() -> Duration {
    match emulated::is_inside() {
        true => EMULATED_TIMEOUT,
        false => Program::DEFAULT_TIMEOUT,
    }
}

impl Emulation {
    fn because(why: String) -> Self {
        Self {
            why,
            counted: false,
            extras: Extras::default(),
            is_announced: false,
        }
    }

    pub fn counted() -> Self {
        Self {
            counted: true,
            ..Self::because("only it can count instructions".into())
        }
    }

    /// Says that it is used, unless that has been said.
    pub fn announce(&self) {
        if !self.is_announced {
            say(format_args!(
                "using the emulated host, which is slow and no security boundary: {}",
                self.why
            ));
        }
    }

    pub fn with(self, extras: Extras) -> Self {
        Self { extras, ..self }
    }

    /// Runs this same command on the emulated host, which sees little more than the paths given.
    pub fn rerun(self, read: Vec<PathBuf>, write: Vec<PathBuf>, guest_memory: u64) -> Result<u8> {
        self.rerun_with(Vec::new(), View::Only { read, write }, guest_memory)
    }

    pub fn rerun_with(
        self,
        more_arguments: Vec<OsString>,
        view: View,
        guest_memory: u64,
    ) -> Result<u8> {
        let binary = env::current_exe()
            .map_err(|error| Failure::ours(format!("cannot find our own binary: {error}")))?;
        let command = [binary.into()]
            .into_iter()
            .chain(env::args_os().skip(1))
            .chain(more_arguments);
        self.run(command.collect(), view, guest_memory)
    }

    pub fn run(mut self, command: Vec<OsString>, view: View, guest_memory: u64) -> Result<u8> {
        let home = Home::from_env()?;
        self.extras.env.extend(home.as_variables());
        // One that doesn't exist could not be made from inside.
        _ = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(home.templates());
        self.extras.state.push(home.templates().into());
        let given = |name: &str| Some((name.into(), env::var_os(name)?));
        (self.extras.env).extend(jail::VARIABLES.into_iter().filter_map(given));
        self.announce();
        let launch = Launch {
            command,
            view,
            counted: self.counted,
            memory_mib: (guest_memory >> 20) + HOST_MEMORY_MIB,
            extras: self.extras,
            state: home.folder().into(),
            private: SERVER_FOLDERS.map(|name| home.folder().join(name)).into(),
            is_strict: jail::from_env()?.strict,
        };
        Ok(emulated::run(launch, &home.cache(), &progress::reporter())?)
    }
}
