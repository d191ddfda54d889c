//! The cgroups that programs make beside those of the runs, as container runtimes do.

use std::collections::HashSet;
use std::fs;
use std::iter::successors;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::control_file::{RUN_PREFIX, RUNS, write_setting};
use super::members::{children, parse_pid, processes};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Those at the top. Any others are below them.
pub fn cgroups() -> Vec<PathBuf> {
    let mut cgroups = children(RUNS.as_ref()).unwrap_or_default();
    cgroups.retain(|cgroup| {
        let name = cgroup.file_name().unwrap_or_default();
        !name.as_bytes().starts_with(RUN_PREFIX.as_bytes())
    });
    cgroups
}

/// Kills the processes in foreign cgroups that descend from a process in the cgroup `run`. That
/// may be left frozen, and is to be killed next.
pub fn kill_descendants(run: &str, timeout: Duration) {
    if cgroups().is_empty() {
        return;
    }
    // Otherwise a runtime could start another container, or exit and so orphan one.
    let _ = write_setting(run, "cgroup.freeze", "1");
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        let ancestors: HashSet<_> = HashSet::from_iter(processes(vec![run.into()]));
        let mut descendants = processes(cgroups());
        descendants.retain(|&pid| {
            successors(parent(pid), |&pid| parent(pid)).any(|pid| ancestors.contains(&pid))
        });
        if descendants.is_empty() {
            return;
        }
        for pid in descendants {
            let _ = kill_process(pid, Signal::KILL);
        }
        sleep(POLL_INTERVAL);
    }
}

fn parent(pid: Pid) -> Option<Pid> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    parse_pid(
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:\t"))?,
    )
}
