//! Confines QEMU to its own files and the shared folders.
//!
//! The calling binary is started again with [`JAIL_COMMAND`]. It reads a [`JailPlan`] from the socket
//! on its standard input, enters the jail, answers with a [`JailReport`], and becomes QEMU.

mod namespaces;
mod plan;
mod seccomp;

use std::convert::Infallible;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

pub use self::plan::{Confinement, JailPlan, JailReport};
use crate::blocking::BlockingWriter;
use crate::error::{Context, Error};
use crate::frame::{read_frame, write_frame};

/// The hidden subcommand, without arguments, for which `main` must call [`exec_jailed_qemu`].
pub const JAIL_COMMAND: &str = "emulated-host-jail";
const LANDLOCK_ABI: ABI = ABI::V6;

/// Enters the jail and becomes QEMU. If that fails, `main` should print the error and exit.
pub fn exec_jailed_qemu() -> Result<Infallible, Error> {
    let plan: JailPlan = read_frame(io::stdin()).context("read the plan of QEMU's jail")?;
    let program_files = plan.program_files();
    let mut confinement = Confinement {
        gaps: Vec::new(),
        unmapped_group: None,
    };
    if plan.has_namespaces {
        match namespaces::enter(&plan, &program_files) {
            Ok(group) => confinement.unmapped_group = group,
            Err(error) => {
                send(&JailReport::NamespacesRefused(error.to_string()))?;
                return Err(error);
            }
        }
    }
    match enter_landlock(&plan, &program_files) {
        Ok(()) => {}
        Err(RulesetError::HandleAccesses(_)) => {
            confinement
                .gaps
                .push("Landlock (it takes Linux 5.19, with landlock in its lsm= list)".into());
        }
        Err(error) => confinement.gaps.push(format!("Landlock ({error})")),
    }
    drop_privileges().context("drop QEMU's privileges")?;
    seccomp::install()
        .map_err(io::Error::other)
        .context("install QEMU's seccomp filter")?;
    send(&JailReport::Entered(confinement))?;
    let error = Command::new(&plan.program)
        .args(&plan.arguments)
        .env_clear()
        .exec();
    Err(error).context(format_args!("run {:?}", plan.program))
}

fn send(report: &JailReport) -> Result<(), Error> {
    write_frame(BlockingWriter(io::stdin()), report).context("report on QEMU's jail")
}

/// Denies all other files, all TCP ports, and signals to other processes.
fn enter_landlock(plan: &JailPlan, program_files: &[PathBuf]) -> Result<(), RulesetError> {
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
    let inherited = plan
        .inherited
        .iter()
        .map(|file| (file, PathBuf::from(&file.path)));
    for (share, path) in plan.shares.iter().zip(plan.share_paths()).chain(inherited) {
        let access = if share.writable { write } else { read };
        ruleset = ruleset.add_rules(path_beneath_rules([path], access))?;
    }
    ruleset.restrict_self().map(drop)
}

/// Root keeps the capabilities to work with other users' files in the shares. For any other user, `exec`
/// drops those capabilities too.
fn drop_privileges() -> io::Result<()> {
    let for_files = CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::FOWNER
        | CapabilitySet::FSETID;
    let kept = capabilities(None)?.permitted & for_files;
    set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        },
    )?;
    // A core dump would put the machine's memory, with any secrets, on the disk.
    let none = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    Ok(setrlimit(Resource::Core, none)?)
}
