//! How much of the network one sandbox may use.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::lock;

/// Limits on one sandbox's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Connections open at once; further ones are refused. The default is 512.
    pub connections: NonZeroU32,
    /// New connections a second; further ones wait their turn. The default is 500.
    pub connections_per_second: NonZeroU32,
    /// Bytes a second, over all connections and both directions. The default is no limit.
    pub bytes_per_second: Option<NonZeroU64>,
    /// How long a connection may carry nothing before it is reset. The default is 10 minutes.
    pub idle: Duration,
    /// How long a refused client on port 80 or 443 has to speak, so that it can be told why in its
    /// own protocol. It is then reset. The default is a second.
    pub refusal_wait: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: const { NonZeroU32::new(512).unwrap() },
            connections_per_second: const { NonZeroU32::new(500).unwrap() },
            bytes_per_second: None,
            idle: Duration::from_secs(600),
            refusal_wait: Duration::from_secs(1),
        }
    }
}

/// Spreads work over time at a given rate, after a burst of one second's worth.
#[derive(Debug, Default)]
pub(crate) struct Pacer {
    /// When all that was charged so far will have been paid for.
    paid_at: Mutex<Option<Instant>>,
}

impl Pacer {
    const BURST: Duration = Duration::from_secs(1);

    pub(crate) fn charge(&self, amount: u64, per_second: NonZeroU64) {
        let cost = Duration::from_nanos(amount.saturating_mul(1_000_000_000) / per_second);
        let now = Instant::now();
        let mut paid_at = lock(&self.paid_at);
        *paid_at = Some(paid_at.map_or(now, |time| time.max(now)) + cost);
    }

    /// When work may go on, unless it may right now.
    pub(crate) fn blocked_until(&self) -> Option<Instant> {
        let paid_at = (*lock(&self.paid_at))?;
        (paid_at > Instant::now() + Self::BURST).then(|| paid_at - Self::BURST)
    }
}
