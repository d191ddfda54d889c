//! The state that all of one sandbox's connections share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use tokio::sync::watch;

use crate::audit::Audit;
use crate::meter::ByteCounts;
use crate::rate_limiter::RateLimiter;
use crate::{CertificateAuthority, Network, Policy};

pub(crate) struct SandboxState {
    pub id: String,
    /// The current policy. Open connections subscribe to its changes.
    pub policy: watch::Sender<Arc<Policy>>,
    pub authority: Option<CertificateAuthority>,
    pub network: Arc<dyn Network>,
    pub audit: Audit,
    pub connections_seen: AtomicU64,
    pub connections_open: AtomicU32,
    /// Refused connections that are kept open to tell the client why.
    pub refusals_open: AtomicU32,
    pub connection_limiter: RateLimiter,
    pub bandwidth_limiter: RateLimiter,
    pub total_bytes: ByteCounts,
}

/// One unit of a limited count, given back on drop. Unlike a semaphore's, the limit can differ
/// from call to call, as it does when the policy is replaced.
pub(crate) struct Permit<'a>(&'a AtomicU32);

impl<'a> Permit<'a> {
    pub(crate) fn try_acquire(count: &'a AtomicU32, limit: u32) -> Option<Self> {
        let updated = count.fetch_update(Relaxed, Relaxed, |open| (open < limit).then(|| open + 1));
        updated.ok().map(|_| Self(count))
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
