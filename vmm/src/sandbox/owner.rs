//! What a sandbox shares with its handles and with operations under way, and who ends it.

use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Instant;

use spacelet_error::StopReason;

use super::channel::Channel;
use super::lineage::Lineage;
use crate::network::Egress;

/// Handles hold this weakly, so that none keeps a dropped sandbox alive.
#[derive(Debug)]
pub(crate) struct Inner {
    pub(super) id: String,
    pub(super) channel: Channel,
    pub(super) egress: Egress,
    pub(super) requested_at: Instant,
    pub(super) disk_size: u64,
    pub(super) lineage: Lineage,
}

/// The sandbox's own share of [`Inner`].
#[derive(Debug)]
pub(super) struct Owner {
    share: Arc<Inner>,
    /// Dropped after `share`, so it acts only if an operation is under way. That then fails, and
    /// lets go of its own share.
    _last_word: KillOnDrop,
}

impl Owner {
    pub(super) fn new(inner: Inner) -> Self {
        let share = Arc::new(inner);
        Self {
            _last_word: KillOnDrop(KillHandle(Arc::downgrade(&share))),
            share,
        }
    }
}

impl Deref for Owner {
    type Target = Arc<Inner>;

    fn deref(&self) -> &Arc<Inner> {
        &self.share
    }
}

#[derive(Debug)]
struct KillOnDrop(KillHandle);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill();
    }
}

/// Ends a sandbox from any thread, without keeping it alive. From
/// [`Sandbox::kill_handle`](crate::Sandbox::kill_handle).
#[derive(Debug, Clone)]
pub struct KillHandle(pub(super) Weak<Inner>);

impl KillHandle {
    /// As [`Sandbox::kill`](crate::Sandbox::kill). It does nothing once the sandbox has gone.
    pub fn kill(&self) {
        if let Some(inner) = self.0.upgrade() {
            inner.channel.end(StopReason::Killed);
        }
    }
}
