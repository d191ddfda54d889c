//! The limit on all runs' memory, and a prompt end for a program that reaches it.
//!
//! The kernel kills only once it can reclaim nothing. Before that it evicts the program's own code
//! and reads it back, over and over, so the program would crawl until its deadline.

use std::fs::{self, File};
use std::mem::take;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::process::{Signal, pidfd_send_signal};

use super::control_file::{RUNS, parse_counter, write_setting};
use crate::console::log;
use crate::error::{Context, Result};
use crate::mutex::lock;
use crate::poll::{readable, wait_any, wait_until};

pub const MIB: u64 = 1 << 20;
/// Reserved for guest-init, vsock's buffers and the kernel, in addition to 1/64 of free memory.
const RESERVED_BYTES: u64 = 12 * MIB;
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The pidfds of the processes that are killed before any program runs out of memory.
pub type Expendable = Arc<Mutex<Weak<Vec<OwnedFd>>>>;

/// How many bytes all runs may use together.
pub fn compute() -> Result<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").context("read /proc/meminfo")?;
    let free = parse_counter(&meminfo, "MemFree:").unwrap_or(0) * 1024;
    Ok(free
        .saturating_sub(RESERVED_BYTES + free / 64)
        .max(free / 2))
}

/// Sets the limit, and starts a thread that wakes only when the runs reach it.
pub fn enforce(limit: u64, expendable: Expendable) -> Result<()> {
    set_limit(limit)?;
    let events = File::open(format!("{RUNS}/memory.events")).context("open memory.events")?;
    let watch = move || {
        loop {
            // Reading arms the notification.
            let _ = events.read_at(&mut [0; 256], 0);
            wait_any([Some((events.as_fd(), PollFlags::PRI))], None);
            stop_thrashing(limit, &expendable).unwrap_or_else(log);
        }
    };
    std::thread::Builder::new()
        .spawn(watch)
        .map(drop)
        .context("start watching memory")
}

fn set_limit(bytes: u64) -> Result<()> {
    write_setting(RUNS, "memory.max", &bytes.to_string())
}

/// If the page cache has shrunk below a minimum, briefly lowers the limit by a little more than
/// that minimum. The kernel then either frees as much or kills the largest process, as it would
/// later.
fn stop_thrashing(limit: u64, expendable: &Expendable) -> Result<()> {
    let min_cache = (limit / 16).min(24 * MIB);
    let stat = fs::read_to_string(format!("{RUNS}/memory.stat")).context("read memory.stat")?;
    let lru_lists = ["active_file", "inactive_file"].into_iter();
    if lru_lists
        .filter_map(|name| parse_counter(&stat, name))
        .sum::<u64>()
        >= min_cache
    {
        return Ok(());
    }
    let expendable = take(&mut *lock(expendable));
    let pidfds = expendable.upgrade().unwrap_or_default();
    let kill = |pidfd: &&OwnedFd| pidfd_send_signal(pidfd, Signal::KILL).is_ok();
    let killed = Vec::from_iter(pidfds.iter().filter(kill));
    if !killed.is_empty() {
        for pidfd in killed {
            wait_until(readable(pidfd), Instant::now() + EXIT_TIMEOUT);
        }
        return Ok(());
    }
    let lowered = set_limit(limit - min_cache - min_cache / 4);
    set_limit(limit).and(lowered)
}
