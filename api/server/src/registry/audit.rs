//! A sandbox's latest audit events.

use std::collections::VecDeque;
use std::sync::Mutex;

use spacelet_vmm::proxy::Event;

use crate::lock;

const KEPT: usize = 1000;

/// Each event with its number, from 1.
#[derive(Default)]
pub struct AuditLog(Mutex<VecDeque<(u64, Event)>>);

impl AuditLog {
    pub(super) fn push(&self, event: &Event) {
        let mut events = lock(&self.0);
        let number = events.back().map_or(1, |(last, _)| last + 1);
        if events.len() == KEPT {
            events.pop_front();
        }
        events.push_back((number, event.clone()));
    }

    pub fn events(&self) -> Vec<(u64, Event)> {
        lock(&self.0).iter().cloned().collect()
    }
}
