//! Notices when a guest stalls in counted time.
//!
//! A guest of the emulated host now and then spins for ever. Timeouts in counted time would take
//! hours to end it, so this reads the hardware clock, which follows real time.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;
use std::{fs, process, thread};

use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};

use crate::error::Result;
use crate::processes::descendants;

/// The exit status of a benchmark that has stalled, and is worth starting again.
pub const STALLED_STATUS: u8 = 124;

const REAL_TIME_FILE: &str = "/sys/class/rtc/rtc0/since_epoch";
/// In counted time. A check takes some 20 µs, so few samples include one.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// In real seconds, for any step between two reports of progress. Taking a snapshot is one.
const STEP_LIMIT: u64 = 900;
const FIRST_SAMPLE_LIMIT: u64 = 240;
/// A sample has stalled once it has taken this many times the real time of the one before it.
const SAMPLE_FACTOR: u64 = 5;
const MIN_SAMPLE_LIMIT: u64 = 15;
const MAX_ATTEMPTS: u32 = 3;

/// Does nothing unless it was [started](Self::start).
#[derive(Default)]
pub(crate) struct Watchdog(Option<Arc<Mutex<Deadlines>>>);

/// In real seconds.
struct Deadlines {
    step: u64,
    sample: Option<u64>,
    has_killed: bool,
}

impl Watchdog {
    pub(crate) fn start() -> Self {
        Self(real_seconds().map(|now| {
            let deadlines = Arc::new(Mutex::new(Deadlines {
                step: now + STEP_LIMIT,
                sample: None,
                has_killed: false,
            }));
            let watched = Arc::downgrade(&deadlines);
            thread::spawn(move || watch(&watched));
            deadlines
        }))
    }

    pub(crate) fn note_progress(&self) {
        self.update(|deadlines, now| deadlines.step = now + STEP_LIMIT);
    }

    /// Takes a sample, and again if its guest stalls. `usual_seconds` is the real time of an earlier
    /// sample of the same kind, and is set to this one's.
    pub(crate) fn retry<T>(
        &self,
        usual_seconds: &mut Option<u64>,
        on_stall: impl Fn(),
        sample: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let limit = usual_seconds.map_or(FIRST_SAMPLE_LIMIT, |usual| {
            MIN_SAMPLE_LIMIT.max(usual * SAMPLE_FACTOR)
        });
        for _ in 0..MAX_ATTEMPTS {
            let Some(start) = self.update(|deadlines, now| {
                deadlines.step = now + limit + STEP_LIMIT;
                deadlines.sample = Some(now + limit);
                deadlines.has_killed = false;
                now
            }) else {
                return sample();
            };
            let result = sample();
            let has_stalled = self.update(|deadlines, now| {
                deadlines.sample = None;
                *usual_seconds = Some(now.saturating_sub(start));
                deadlines.has_killed
            });
            if has_stalled != Some(true) {
                return result;
            }
            on_stall();
        }
        exit_as_stalled()
    }

    fn update<T>(&self, change: impl FnOnce(&mut Deadlines, u64) -> T) -> Option<T> {
        let deadlines = self.0.as_ref()?;
        let mut deadlines = deadlines.lock().unwrap_or_else(PoisonError::into_inner);
        Some(change(&mut deadlines, real_seconds()?))
    }
}

fn watch(deadlines: &Weak<Mutex<Deadlines>>) {
    while let Some(deadlines) = deadlines.upgrade() {
        Watchdog(Some(deadlines)).update(|deadlines, now| {
            if now > deadlines.step {
                exit_as_stalled();
            }
            if deadlines.sample.is_some_and(|deadline| now > deadline) {
                deadlines.has_killed |= kill_busy_descendants();
            }
        });
        thread::sleep(CHECK_INTERVAL);
    }
}

/// A stalled guest's thread is the only one that is always runnable. Returns whether there was any.
fn kill_busy_descendants() -> bool {
    let is_running = |pid: u32| {
        let threads = Process::new(pid as i32).and_then(|process| process.tasks());
        let mut stats = threads
            .into_iter()
            .flatten()
            .flatten()
            .map(|task| task.stat());
        stats.any(|stat| stat.is_ok_and(|stat| stat.state == 'R'))
    };
    let mut busy = descendants(process::id());
    for _ in 0..3 {
        busy.retain(|&pid| is_running(pid));
        thread::sleep(Duration::from_millis(5));
    }
    for pid in busy.iter().filter_map(|&pid| Pid::from_raw(pid as i32)) {
        let _ = kill_process(pid, Signal::KILL);
    }
    !busy.is_empty()
}

/// The emulated host ends with this process, so nothing needs cleaning up.
fn exit_as_stalled() -> ! {
    eprintln!("spacelet: the benchmark has stalled, as guests in counted time sometimes do");
    process::exit(STALLED_STATUS.into())
}

fn real_seconds() -> Option<u64> {
    fs::read_to_string(REAL_TIME_FILE).ok()?.trim().parse().ok()
}
