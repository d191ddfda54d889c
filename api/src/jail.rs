//! The workers' jail as the environment sets it, and the cgroup that is delegated to this process.

use std::env;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use spacelet_vmm::Jail;

use crate::failure::{Failure, Result};

const STRICTNESS: &str = "SPACELET_JAIL";
const CGROUP: &str = "SPACELET_CGROUP";
pub const VARIABLES: [&str; 2] = [STRICTNESS, CGROUP];

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const TREE: &str = "/sys/fs/cgroup";
/// Where this process stands aside: a cgroup that has controllers for its children holds no process.
const LEAF: &str = "supervisor";

/// It changes nothing.
pub fn from_env() -> Result<Jail> {
    let mut jail = Jail::default();
    let strictness = env::var_os(STRICTNESS).unwrap_or_default();
    jail.strict = match strictness.to_str() {
        Some("" | "auto") => false,
        Some("strict") => true,
        _ => {
            let problem = format!("{STRICTNESS} is {strictness:?}, but must be auto or strict");
            return Err(Failure::usage(problem));
        }
    };
    jail.cgroup = match env::var_os(CGROUP).filter(|it| !it.is_empty()) {
        Some(named) => Some(named.into()),
        None => delegated(),
    };
    Ok(jail)
}

/// Moves this process out of the jail's cgroup, if it is there.
pub fn vacate(jail: &Jail) -> Result<()> {
    let is_ours = |folder: &&Path| own().as_deref() == Some(folder) && !is_root(folder);
    let Some(leaf) = jail
        .cgroup
        .as_deref()
        .filter(is_ours)
        .map(|it| it.join(LEAF))
    else {
        return Ok(());
    };
    (fs::create_dir_all(&leaf).and_then(|()| fs::write(leaf.join("cgroup.procs"), "0")))
        .map_err(|error| Failure::ours(format!("cannot move into the cgroup {leaf:?}: {error}")))
}

/// Fails unless `cgroup` could limit workers.
pub fn check_controllers(cgroup: &Path) -> io::Result<()> {
    let offered = fs::read_to_string(cgroup.join("cgroup.controllers"))?;
    let lacks = |name: &&str| !offered.split_whitespace().any(|it| it == *name);
    match CONTROLLERS.into_iter().find(lacks) {
        Some(name) => Err(io::Error::other(format!("it lacks the {name} controller"))),
        None => Ok(rustix::fs::access(cgroup, rustix::fs::Access::WRITE_OK)?),
    }
}

/// The cgroup that systemd has marked as ours, if no other process is in it.
fn delegated() -> Option<PathBuf> {
    let mut folder = own()?;
    if folder.ends_with(LEAF) {
        folder.pop();
    }
    let mut mark = [0];
    rustix::fs::getxattr(&folder, "user.delegate", &mut mark).ok()?;
    let (members, us) = (
        fs::read_to_string(folder.join("cgroup.procs")).ok()?,
        std::process::id(),
    );
    let is_free = members.lines().all(|pid| pid.parse() == Ok(us));
    (mark == *b"1" && is_free && check_controllers(&folder).is_ok()).then_some(folder)
}

fn own() -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))?;
    Some(Path::new(TREE).join(path))
}

fn is_root(cgroup: &Path) -> bool {
    !cgroup.join("cgroup.type").exists()
}
