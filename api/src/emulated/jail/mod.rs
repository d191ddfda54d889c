//! Confines QEMU to its own files and the shared folders.
//!
//! Our binary is started again with [`JAIL_COMMAND`](super::JAIL_COMMAND). It reads a [`Plan`] from
//! the socket on its standard input, enters the jail, answers with a [`Report`], and becomes QEMU.

mod namespaces;
mod seccomp;

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use serde::{Deserialize, Serialize};

use super::error::{Context, Error};
use super::view::SYSTEM;
use super::wire::{Share, encode_frame, read_frame};
use crate::output::Blocking;

/// Where a QEMU that is not the system's keeps its files, below the parent of its `bin`.
const INSTALLED: [&str; 4] = ["lib", "lib64", "share/qemu", "share/seabios"];
const PACKAGE_STORES: [&str; 2] = ["/nix/store", "/gnu/store"];
const LANDLOCK_ABI: ABI = ABI::V6;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// A path that leads through no symbolic link.
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// The inherited files that QEMU opens again by name.
    pub inherited: Vec<Share>,
    pub shares: Vec<Share>,
    /// Folders within shares that appear empty.
    pub hidden: Vec<OsString>,
    pub has_namespaces: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Entered(Confinement),
    /// The process may be left in some of them, so it ends. Try again without.
    NamespacesRefused(String),
}

#[derive(Serialize, Deserialize)]
pub struct Confinement {
    /// Each layer that this host refuses, with the reason.
    pub gaps: Vec<String>,
    /// The group that stands for all but the user's main one, if there is a user namespace.
    pub unmapped_group: Option<u32>,
}

impl Plan {
    /// Where QEMU finds each share.
    pub fn share_paths(&self) -> Vec<PathBuf> {
        if self.has_namespaces {
            return (0..self.shares.len()).map(namespaces::share_path).collect();
        }
        (self.shares.iter())
            .map(|share| PathBuf::from(&share.path))
            .collect()
    }

    /// What QEMU needs in order to start. None of these paths is within another.
    fn program_files(&self) -> Vec<PathBuf> {
        let program = Path::new(&self.program);
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        let system = SYSTEM.iter().chain(&PACKAGE_STORES).map(PathBuf::from);
        let installed = INSTALLED.map(|folder| prefix.join(folder));
        let mut paths: Vec<PathBuf> = Vec::new();
        for path in system.chain(installed).chain([program.into()]) {
            if path.exists() && !paths.iter().any(|earlier| path.starts_with(earlier)) {
                paths.push(path);
            }
        }
        paths
    }
}

/// What [`JAIL_COMMAND`](super::JAIL_COMMAND) runs. It returns only if QEMU can't be started.
pub fn jail_main() -> ExitCode {
    let Err(error) = enter_and_exec();
    eprintln!("{error}");
    ExitCode::FAILURE
}

fn enter_and_exec() -> Result<Infallible, Error> {
    let plan: Plan = read_frame(&mut io::stdin()).context("read the plan of QEMU's jail")?;
    let program_files = plan.program_files();
    let mut confinement = Confinement {
        gaps: Vec::new(),
        unmapped_group: None,
    };
    if plan.has_namespaces {
        match namespaces::enter(&plan, &program_files) {
            Ok(group) => confinement.unmapped_group = group,
            Err(error) => {
                send(&Report::NamespacesRefused(error.to_string()))?;
                return Err(error);
            }
        }
    }
    match enter_landlock(&plan, &program_files) {
        Ok(()) => {}
        Err(RulesetError::HandleAccesses(_)) => {
            let gap = "Landlock (it takes Linux 5.19, with landlock in its lsm= list)";
            confinement.gaps.push(gap.into());
        }
        Err(error) => confinement.gaps.push(format!("Landlock ({error})")),
    }
    drop_privileges().context("drop QEMU's privileges")?;
    (seccomp::install().map_err(io::Error::other)).context("install QEMU's seccomp filter")?;
    send(&Report::Entered(confinement))?;
    let mut command = Command::new(&plan.program);
    let error = command.args(&plan.arguments).env_clear().exec();
    Err(error).context(format_args!("run {:?}", plan.program))
}

fn send(report: &Report) -> Result<(), Error> {
    encode_frame(report)
        .and_then(|frame| Blocking(io::stdin()).write_all(&frame))
        .context("report on QEMU's jail")
}

/// Denies all other files, all TCP ports, and signals to other processes.
fn enter_landlock(plan: &Plan, program_files: &[PathBuf]) -> Result<(), RulesetError> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let devices = AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
    let write = read | (AccessFs::from_write(LANDLOCK_ABI) & !devices);
    let mut ruleset = Ruleset::default()
        // A Landlock without this right refuses every rename from one folder to another.
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::Refer)?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
        .handle_access(AccessNet::from_all(LANDLOCK_ABI))?
        .scope(Scope::from_all(LANDLOCK_ABI))?
        .create()?
        .add_rules(path_beneath_rules(program_files, read | AccessFs::Execute))?;
    let inherited = (plan.inherited.iter()).map(|file| (file, PathBuf::from(&file.path)));
    for (share, path) in plan.shares.iter().zip(plan.share_paths()).chain(inherited) {
        let access = if share.writable { write } else { read };
        ruleset = ruleset.add_rules(path_beneath_rules([path], access))?;
    }
    ruleset.restrict_self().map(drop)
}

/// Root keeps what it takes to work with other users' files in the shares. For anyone else, `exec`
/// drops those too.
fn drop_privileges() -> io::Result<()> {
    let for_files = CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::FOWNER
        | CapabilitySet::FSETID;
    let kept = capabilities(None)?.permitted & for_files;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, sets)?;
    // A core dump would put the machine's memory, with any secrets, on the disk.
    let none = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    Ok(setrlimit(Resource::Core, none)?)
}
