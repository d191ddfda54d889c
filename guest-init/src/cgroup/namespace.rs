//! Hides the real root cgroup, in which only guest-init lives.
//!
//! Container runtimes make their cgroups at the root. In this namespace the root is the cgroup of
//! all runs, so its limits apply to containers too.

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::control_file::{RUNS, write_setting};
use crate::console::log;
use crate::error::{Context, Result};
use crate::files::make_folder;
use crate::sys;

/// Only the calling thread enters the namespace, and so its later threads and children.
pub fn enter() -> Result<()> {
    mount_cgroups()?;
    let real_root = RUNS;
    write_setting(real_root, "cgroup.subtree_control", "+memory +pids")?;
    // With the CPU controller, all runs together get the same share as one of guest-init's threads.
    write_setting(real_root, "cgroup.subtree_control", "+cpu").unwrap_or_else(log);

    // A new namespace is rooted at its creator's cgroup.
    let runs = format!("{real_root}/runs");
    make_folder(&runs)?;
    write_setting(&runs, "cgroup.procs", "0")?;
    sys::unshare_cgroup_namespace().context("make a cgroup namespace")?;
    write_setting(real_root, "cgroup.procs", "0")?;

    unmount(real_root, UnmountFlags::empty()).context("unmount the root cgroup")?;
    mount_cgroups()
}

fn mount_cgroups() -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("cgroup2", RUNS, "cgroup2", flags, c"").context(format_args!("mount {RUNS}"))
}
