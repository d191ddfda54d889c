//! The rate limiter for connections, bytes and audit events.

use std::num::NonZeroU64;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::lock;

/// Holds work to a given rate, after a burst of one second's worth.
#[derive(Debug, Default)]
pub(crate) struct RateLimiter {
    /// When all the work charged so far would finish, if it ran at exactly the rate.
    busy_until: Mutex<Option<Instant>>,
}

impl RateLimiter {
    const BURST: Duration = Duration::from_secs(1);

    /// Counts `amount` units of work against the rate.
    pub(crate) fn charge(&self, amount: u64, per_second: NonZeroU64) {
        let cost = Duration::from_nanos(amount.saturating_mul(1_000_000_000) / per_second);
        let now = Instant::now();
        let mut busy_until = lock(&self.busy_until);
        *busy_until = Some(busy_until.unwrap_or(now).max(now) + cost);
    }

    /// When more work may start, or `None` if it may start now.
    pub(crate) fn blocked_until(&self) -> Option<Instant> {
        let busy_until = (*lock(&self.busy_until))?;
        (busy_until > Instant::now() + Self::BURST).then(|| busy_until - Self::BURST)
    }

    /// Charges one unit of work, and waits until the rate allows it.
    pub(crate) async fn acquire(&self, per_second: NonZeroU64) {
        self.charge(1, per_second);
        if let Some(deadline) = self.blocked_until() {
            sleep_until(deadline).await;
        }
    }
}
