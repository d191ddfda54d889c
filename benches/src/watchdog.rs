//! Notices when a guest stalls in counted time.
//!
//! A guest of the emulated host now and then waits for a spinlock for ever. Timeouts in counted time
//! would take hours to end it, since the emulator runs such a loop very slowly. So this reads the
//! hardware clock, which follows real time.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, process, thread};

use procfs::process::{Process, Task};
use rustix::process::{Pid, Signal, kill_process};

use crate::error::Result;
use crate::processes::descendants;

/// The exit status of a benchmark that has stalled, and is worth starting again.
pub const STALLED_STATUS: u8 = 124;

const REAL_TIME_FILE: &str = "/sys/class/rtc/rtc0/since_epoch";
/// In counted time. Ordinary work gets through it in about a real second.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// Threads are examined only after an interval that took this long, since that disturbs a sample.
const SLOW_INTERVAL_SECONDS: u64 = 4;
/// How long a thread must have run without a page fault or a wait.
const STALL_SECONDS: u64 = 15;
/// For any step between two reports of progress. Taking a snapshot is one.
const STEP_SECONDS: u64 = 900;
const MAX_ATTEMPTS: u32 = 5;

/// By default it does nothing.
#[derive(Default)]
pub(crate) struct Watchdog(Arc<Counts>);

#[derive(Default)]
struct Counts {
    steps: AtomicU64,
    kills: AtomicU64,
}

/// A runnable thread. It compares equal later only if it has neither faulted nor waited since.
#[derive(PartialEq)]
struct BusyThread {
    pid: i32,
    tid: i32,
    faults: u64,
    waits: Option<u64>,
}

impl Watchdog {
    pub(crate) fn start() -> Self {
        let watchdog = Self::default();
        let counts = Arc::downgrade(&watchdog.0);
        thread::spawn(move || watch(&counts));
        watchdog
    }

    pub(crate) fn note_progress(&self) {
        self.0.steps.fetch_add(1, Ordering::Relaxed);
    }

    /// Does `work`, and does it again if a guest stalled meanwhile.
    pub(crate) fn retry<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        for _ in 0..MAX_ATTEMPTS {
            self.note_progress();
            let kills = self.kills();
            let result = work();
            if self.kills() == kills {
                return result;
            }
        }
        exit_as_stalled()
    }

    fn kills(&self) -> u64 {
        self.0.kills.load(Ordering::SeqCst)
    }
}

/// Ends when the watchdog is dropped, or if there is no hardware clock.
fn watch(counts: &Weak<Counts>) -> Option<()> {
    let mut last_check = real_seconds()?;
    let mut last_step = 0;
    let mut last_step_time = last_check;
    // Each with the time at which it was first seen.
    let mut suspects: Vec<(BusyThread, u64)> = Vec::new();
    loop {
        thread::sleep(CHECK_INTERVAL);
        let counts = counts.upgrade()?;
        let now = real_seconds()?;
        let step = counts.steps.load(Ordering::Relaxed);
        if step != last_step {
            last_step = step;
            last_step_time = now;
        } else if now > last_step_time + STEP_SECONDS {
            exit_as_stalled();
        }
        let is_slow = now >= last_check + SLOW_INTERVAL_SECONDS;
        last_check = now;
        let busy = if is_slow { busy_threads() } else { Vec::new() };
        suspects = Vec::from_iter(busy.into_iter().map(|thread| {
            let known = suspects.iter().find(|(other, _)| *other == thread);
            (thread, known.map_or(now, |&(_, since)| since))
        }));
        for (thread, since) in &suspects {
            if now >= since + STALL_SECONDS {
                eprintln!("spacelet: killing a guest that has stalled");
                counts.kills.fetch_add(1, Ordering::SeqCst);
                let _ = kill_process(Pid::from_raw(thread.pid)?, Signal::KILL);
            }
        }
    }
}

/// Of the processes that this one has started.
fn busy_threads() -> Vec<BusyThread> {
    let describe = |task: Task| {
        let stat = task.stat().ok().filter(|stat| stat.state == 'R')?;
        Some(BusyThread {
            pid: task.pid,
            tid: task.tid,
            faults: stat.minflt + stat.majflt,
            waits: task.status().ok()?.voluntary_ctxt_switches,
        })
    };
    descendants(process::id())
        .into_iter()
        .filter_map(|pid| Process::new(pid as i32).ok()?.tasks().ok())
        .flatten()
        .filter_map(|task| describe(task.ok()?))
        .collect()
}

/// The emulated host ends with this process, so nothing needs cleaning up.
fn exit_as_stalled() -> ! {
    eprintln!("spacelet: the benchmark has stalled, as guests in counted time sometimes do");
    process::exit(STALLED_STATUS.into())
}

fn real_seconds() -> Option<u64> {
    fs::read_to_string(REAL_TIME_FILE).ok()?.trim().parse().ok()
}
