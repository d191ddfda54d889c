//! The wall clock, and deadlines.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_settime};

use crate::error::{Context, Result};

pub fn set_wall_clock(since_1970: Duration) -> Result<()> {
    let time = Timespec {
        tv_sec: since_1970.as_secs() as _,
        tv_nsec: since_1970.subsec_nanos().into(),
    };
    clock_settime(ClockId::Realtime, time).context("set the clock")
}

pub fn deadline_after(timeout_millis: Option<u64>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(timeout_millis?))
}

pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
