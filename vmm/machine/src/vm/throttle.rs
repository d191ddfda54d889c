//! Limits the rate of a guest's disk I/O.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use spacelet_devices::IoCounts;

/// After an idle time, this much time's worth of I/O may be done at once.
const BURST: Duration = Duration::from_secs(1);

/// The limits per second on all of a guest's disks together.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct DiskRate {
    /// The most bytes read and written.
    pub bytes: Option<NonZeroU64>,
    /// The most requests.
    pub requests: Option<NonZeroU64>,
}

pub(super) struct Throttle {
    rate: DiskRate,
    /// When all the I/O so far would have ended, at exactly the limit.
    busy_until: Instant,
}

impl Throttle {
    /// `None` if there is no limit.
    pub(super) fn new(rate: DiskRate, now: Instant) -> Option<Self> {
        rate.bytes.or(rate.requests).map(|_| Self {
            rate,
            busy_until: now,
        })
    }

    pub(super) fn charge(&mut self, work: IoCounts, now: Instant) {
        let cost = |amount: u64, rate: Option<NonZeroU64>| {
            rate.map_or(0, |rate| amount.saturating_mul(1_000_000_000) / rate)
        };
        let nanos = cost(work.bytes, self.rate.bytes).max(cost(work.requests, self.rate.requests));
        self.busy_until = self.busy_until.max(now) + Duration::from_nanos(nanos);
    }

    /// How long the disks must wait before their next request, if at all.
    pub(super) fn delay(&self, now: Instant) -> Option<Duration> {
        self.busy_until.checked_duration_since(now + BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tighter_rate_decides_and_idling_saves_up_one_second() {
        let rate = DiskRate {
            bytes: NonZeroU64::new(1000),
            requests: NonZeroU64::new(10),
        };
        let mut now = Instant::now();
        assert!(Throttle::new(DiskRate::default(), now).is_none());
        let mut throttle = Throttle::new(rate, now).unwrap();
        let mut delay_after = |seconds, bytes, requests| {
            now += Duration::from_secs(seconds);
            throttle.charge(IoCounts { bytes, requests }, now);
            throttle.delay(now).unwrap_or_default().as_millis()
        };
        assert_eq!(delay_after(0, 1000, 1), 0);
        assert_eq!(delay_after(0, 500, 1), 500);
        assert_eq!(delay_after(0, 1, 20), 2500);
        assert_eq!(delay_after(60, 3000, 1), 2000);
    }
}
