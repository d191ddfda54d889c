//! The limit on all runs' memory, and a prompt end for a program that reaches it.
//!
//! The kernel kills only once it can reclaim nothing. Before that it evicts the program's own code
//! and reads it back, over and over, so the program would crawl until its deadline.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::cgroup::{RUNS, counter, set};
use crate::error::{Context, Result};

pub const MIB: u64 = 1 << 20;
/// Kept back for guest-init, vsock's buffers and the kernel, with a share of all memory on top.
const RESERVED: u64 = 12 * MIB;

/// How many bytes all runs may use together.
pub fn limit() -> Result<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").context("read /proc/meminfo")?;
    let free = counter(&meminfo, "MemFree:").unwrap_or(0) * 1024;
    Ok(free.saturating_sub(RESERVED + free / 64).max(free / 2))
}

/// Sets the limit, and starts a thread that wakes only when the runs press against it.
pub fn enforce(limit: u64) -> Result<()> {
    set_limit(limit)?;
    let events = File::open(format!("{RUNS}/memory.events")).context("open memory.events")?;
    let watch = move || {
        loop {
            if let Err(error) = await_pressure(&events).and_then(|()| relieve(limit)) {
                crate::log(error);
            }
        }
    };
    let thread = std::thread::Builder::new().spawn(watch);
    thread.map(drop).context("start watching memory")
}

fn set_limit(bytes: u64) -> Result<()> {
    set(RUNS, "memory.max", &bytes.to_string())
}

fn await_pressure(events: &File) -> Result<()> {
    // Reading arms the notification.
    let _ = events.read_at(&mut [0; 256], 0);
    retry_on_intr(|| poll(&mut [PollFd::new(events, PollFlags::PRI)], None))
        .map(drop)
        .context("watch memory.events")
}

/// If too little is left for the page cache, lowers the limit for a moment by a little more than
/// that. The kernel then either frees this much or kills the largest process, as it would later.
fn relieve(limit: u64) -> Result<()> {
    let least_cache = (limit / 16).min(24 * MIB);
    let stat = fs::read_to_string(format!("{RUNS}/memory.stat")).context("read memory.stat")?;
    let lists = ["active_file", "inactive_file"].into_iter();
    if lists.filter_map(|name| counter(&stat, name)).sum::<u64>() >= least_cache {
        return Ok(());
    }
    let lowered = set_limit(limit - least_cache - least_cache / 4);
    set_limit(limit).and(lowered)
}
