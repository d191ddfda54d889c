//! The workers' jail as the environment sets it, and the cgroup that is delegated to this process.

use std::env;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use spacelet_vmm::Jail;

use crate::failure::{Context, Failure, Result};

const JAIL_VARIABLE: &str = "SPACELET_JAIL";
const CGROUP_VARIABLE: &str = "SPACELET_CGROUP";
pub const VARIABLES: [&str; 2] = [JAIL_VARIABLE, CGROUP_VARIABLE];

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// The child cgroup that this process moves into. A cgroup that enables controllers for its children
/// may hold no process itself.
const OWN_CHILD_CGROUP: &str = "supervisor";

/// Reads the settings, and changes nothing on the system.
pub fn from_env() -> Result<Jail> {
    let mut jail = Jail::default();
    let strictness = env::var_os(JAIL_VARIABLE).unwrap_or_default();
    jail.strict = match strictness.to_str() {
        Some("" | "auto") => false,
        Some("strict") => true,
        _ => {
            return Err(Failure::usage(format!(
                "{JAIL_VARIABLE} is {strictness:?}, but must be auto or strict"
            )));
        }
    };
    jail.cgroup = match env::var_os(CGROUP_VARIABLE).filter(|value| !value.is_empty()) {
        Some(named) => Some(named.into()),
        None => delegated_cgroup(),
    };
    Ok(jail)
}

/// Moves this process out of the jail's cgroup, if it is there.
pub fn leave_cgroup(jail: &Jail) -> Result<()> {
    match &jail.cgroup {
        Some(cgroup) if current_cgroup().as_ref() == Some(cgroup) && !is_root(cgroup) => {
            let child = cgroup.join(OWN_CHILD_CGROUP);
            fs::create_dir_all(&child)
                .and_then(|()| fs::write(child.join("cgroup.procs"), "0"))
                .context(format_args!("move into the cgroup {child:?}"))
        }
        _ => Ok(()),
    }
}

/// Fails unless `cgroup` could limit workers.
pub fn check_controllers(cgroup: &Path) -> io::Result<()> {
    let offered = fs::read_to_string(cgroup.join("cgroup.controllers"))?;
    let lacks = |name: &&str| {
        !offered
            .split_whitespace()
            .any(|controller| controller == *name)
    };
    match CONTROLLERS.into_iter().find(lacks) {
        Some(name) => Err(io::Error::other(format!("it lacks the {name} controller"))),
        None => Ok(rustix::fs::access(cgroup, rustix::fs::Access::WRITE_OK)?),
    }
}

/// The cgroup that systemd has delegated to this process, if no other process is in it.
fn delegated_cgroup() -> Option<PathBuf> {
    let mut folder = current_cgroup()?;
    if folder.ends_with(OWN_CHILD_CGROUP) {
        folder.pop();
    }
    let mut mark = [0];
    rustix::fs::getxattr(&folder, "user.delegate", &mut mark).ok()?;
    let members = fs::read_to_string(folder.join("cgroup.procs")).ok()?;
    let is_alone = members
        .lines()
        .all(|pid| pid.parse() == Ok(std::process::id()));
    if mark != *b"1" || !is_alone || check_controllers(&folder).is_err() {
        return None;
    }
    Some(folder)
}

fn current_cgroup() -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))?;
    Some(Path::new(CGROUP_ROOT).join(path))
}

fn is_root(cgroup: &Path) -> bool {
    !cgroup.join("cgroup.type").exists()
}
