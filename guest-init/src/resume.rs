//! Makes a clone its own machine: fresh randomness and the present time.

use std::fs::File;
use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_settime};

use crate::error::{Context, Result};
use crate::generators::Caches;
use crate::sys;

pub struct Resumer {
    random: File,
}

impl Resumer {
    pub fn new() -> Result<Self> {
        let random = File::open("/dev/urandom").context("open /dev/urandom")?;
        Ok(Self { random })
    }

    pub fn resume(&self, entropy: [u8; 32], now: Duration, caches: Caches) -> Result<()> {
        sys::reseed_kernel(&self.random, entropy).context("reseed the kernel")?;
        caches.refill(&self.random)?;
        set_clock(now)
    }
}

pub fn set_clock(since_1970: Duration) -> Result<()> {
    let time = Timespec {
        tv_sec: since_1970.as_secs() as _,
        tv_nsec: since_1970.subsec_nanos().into(),
    };
    clock_settime(ClockId::Realtime, time).context("set the clock")
}
