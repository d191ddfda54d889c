//! Lists cgroups and their processes.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

pub fn children(cgroup: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            children.push(entry.path());
        }
    }
    Ok(children)
}

/// The processes in these cgroups and below them.
pub fn processes(mut cgroups: Vec<PathBuf>) -> Vec<Pid> {
    let mut pids = Vec::new();
    while let Some(cgroup) = cgroups.pop() {
        // A read fails only if the cgroup is being removed, and so is empty.
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        pids.extend(members.lines().filter_map(parse_pid));
        // A folder has two links, and one more for each folder in it.
        if rustix::fs::stat(&cgroup).is_ok_and(|folder| folder.st_nlink > 2) {
            cgroups.extend(children(&cgroup).unwrap_or_default());
        }
    }
    pids
}

pub fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}
