//! How much of the network one sandbox may use.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

/// Limits on one sandbox's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Connections open at once; further ones are refused. The default is 512.
    pub connections: NonZeroU32,
    /// New connections a second; further ones are delayed. The default is 500.
    pub connections_per_second: NonZeroU32,
    /// Bytes a second, over all connections and both directions. The default is no limit.
    pub bytes_per_second: Option<NonZeroU64>,
    /// How long a connection may carry nothing before it is reset. The default is 10 minutes.
    pub idle: Duration,
    /// How long a refused client on port 80 or 443 has to send its first bytes, so that it can be
    /// told why in its own protocol. After that it is reset. The default is a second.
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
