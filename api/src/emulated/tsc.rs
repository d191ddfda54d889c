//! Measures the timestamp counter, which QEMU passes through to the machine.
//!
//! The machine's own calibration goes wrong when QEMU is preempted, and its clocks then drift.

use std::thread;
use std::time::{Duration, Instant};

use super::sys::timestamp_counter;

const SHORTEST_SPAN: Duration = Duration::from_millis(20);

/// The counter and the time at one moment.
pub struct Reading {
    ticks: u64,
    time: Instant,
}

impl Reading {
    /// The tightest of several tries, since any one may be interrupted.
    pub fn now() -> Self {
        let attempt = || {
            let (before, time) = (timestamp_counter(), Instant::now());
            let ticks = timestamp_counter();
            (ticks.wrapping_sub(before), Self { ticks, time })
        };
        let tighter =
            |best: (u64, Self), next: (u64, Self)| if next.0 < best.0 { next } else { best };
        (0..8).map(|_| attempt()).fold(attempt(), tighter).1
    }

    /// The rate since this reading, rounded so that it is the same at most starts.
    pub fn khz_since(&self) -> u64 {
        thread::sleep(SHORTEST_SPAN.saturating_sub(self.time.elapsed()));
        let now = Self::now();
        let ticks = now.ticks.wrapping_sub(self.ticks) as f64;
        let khz = ticks / (now.time - self.time).as_secs_f64() / 1000.0;
        (khz / 100.0).round() as u64 * 100
    }
}
