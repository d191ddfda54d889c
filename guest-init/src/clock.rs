//! The wall clock, and deadlines.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_settime};

use crate::error::{Context, Result};

pub fn set_wall_clock(unix_time: Duration) -> Result<()> {
    let time = Timespec {
        tv_sec: unix_time.as_secs() as _,
        tv_nsec: unix_time.subsec_nanos().into(),
    };
    clock_settime(ClockId::Realtime, time).context("set the clock")
}

pub fn deadline_after(timeout_millis: Option<u64>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(timeout_millis?))
}

pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
