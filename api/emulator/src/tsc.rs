//! Measures the rate of the timestamp counter, which QEMU passes through to the machine.
//!
//! The machine's own calibration goes wrong when QEMU is preempted, and its clocks then drift.

use std::thread;
use std::time::{Duration, Instant};

use crate::sys::timestamp_counter;

const MIN_INTERVAL: Duration = Duration::from_millis(20);

/// The counter and the time at one moment.
pub struct Reading {
    ticks: u64,
    time: Instant,
}

impl Reading {
    /// Keeps the quickest of several attempts, since any attempt may be preempted.
    pub fn now() -> Self {
        let attempt = || {
            let ticks_before = timestamp_counter();
            let time = Instant::now();
            let ticks = timestamp_counter();
            (ticks.wrapping_sub(ticks_before), Self { ticks, time })
        };
        let mut attempts: [_; 9] = std::array::from_fn(|_| attempt());
        attempts.sort_by_key(|(ticks_taken, _)| *ticks_taken);
        let [(_, quickest), ..] = attempts;
        quickest
    }

    /// The rate since this reading, rounded so that it is the same at most starts.
    pub fn khz_since(&self) -> u64 {
        thread::sleep(MIN_INTERVAL.saturating_sub(self.time.elapsed()));
        let now = Self::now();
        let ticks = now.ticks.wrapping_sub(self.ticks) as f64;
        let khz = ticks / (now.time - self.time).as_secs_f64() / 1000.0;
        (khz / 100.0).round() as u64 * 100
    }
}
