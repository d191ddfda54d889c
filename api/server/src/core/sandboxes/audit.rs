//! A sandbox's latest audit events.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use spacelet_vmm::proxy::Event;

use crate::sync::lock;

const MAX_EVENTS: usize = 1000;

/// Each event with its sequence number, which starts at 1.
#[derive(Default)]
pub struct AuditLog(Mutex<VecDeque<(u64, Event)>>);

impl AuditLog {
    /// A callback for the proxy, which appends each event to this log.
    pub(super) fn sink(self: &Arc<Self>) -> impl Fn(&Event) + use<> {
        let log = self.clone();
        move |event| {
            let mut events = lock(&log.0);
            let number = events.back().map_or(1, |(last, _)| last + 1);
            if events.len() == MAX_EVENTS {
                events.pop_front();
            }
            events.push_back((number, event.clone()));
        }
    }

    pub fn events(&self) -> Vec<(u64, Event)> {
        lock(&self.0).iter().cloned().collect()
    }
}
