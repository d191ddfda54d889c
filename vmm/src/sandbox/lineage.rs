//! What a sandbox passes on to its copies.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spacelet_proxy::{Event, Network};

use super::Language;
use crate::saving::Heritage;

pub(super) type Audit = Arc<dyn Fn(&Event) + Send + Sync>;

/// What a sandbox hands down to its copies.
pub(super) struct Lineage {
    /// Replaced only by whoever has the turn.
    pub(super) heritage: Mutex<Arc<Heritage>>,
    pub(super) audit: Option<Audit>,
    pub(super) network: Option<Arc<dyn Network>>,
    pub(super) language: Option<Language>,
    /// How long its programs stood still for the latest copy.
    pub(super) last_hold: Mutex<Option<Duration>>,
    /// Set while the worker may have frozen a layer of the disk that `heritage` lacks.
    pub(super) is_capturing: AtomicBool,
}

impl fmt::Debug for Lineage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Lineage").finish_non_exhaustive()
    }
}
