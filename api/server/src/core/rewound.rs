//! Sandboxes that have been rewound after a single run, and wait for another with the same settings.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use spacelet_vmm::{Language, Sandbox};

use super::admission::Room;
use super::egress::Egress;
use super::keys::Key;
use super::vm_source::VmSource;
use crate::sync::lock;

const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

/// What two runs must have in common to use the same worker.
#[derive(PartialEq)]
pub struct RunSettings {
    key_id: String,
    /// Whoever had the key's earlier secret is another owner.
    secret_hash: String,
    source: VmSource,
    egress: Egress,
    language: Language,
}

impl RunSettings {
    /// `secret_hash` is the key's at the time of the request.
    pub fn new(
        key: &Key,
        secret_hash: String,
        source: VmSource,
        egress: Egress,
        language: Language,
    ) -> Self {
        Self {
            key_id: key.id().into(),
            secret_hash,
            source,
            egress,
            language,
        }
    }
}

/// Like ready sandboxes, they hold no permit, and only take room that the limits leave free.
pub struct RewoundSandboxes<S = Sandbox> {
    max_count: usize,
    /// The oldest is first.
    idle: Mutex<Vec<Idle<S>>>,
}

struct Idle<S> {
    sandbox: S,
    settings: RunSettings,
    memory: u64,
    since: Instant,
}

impl RewoundSandboxes {
    /// Rewinds and keeps a sandbox with this much memory, and blocks meanwhile. One that can't be
    /// rewound is discarded.
    pub fn rewind_and_keep(&self, sandbox: Sandbox, settings: RunSettings, memory: u64) {
        if self.max_count == 0 {
            return;
        }
        match sandbox.rewind() {
            Ok(()) => drop(self.keep(sandbox, settings, memory)),
            Err(error) => tracing::debug!(%error, "cannot rewind a sandbox"),
        }
    }
}

impl<S> RewoundSandboxes<S> {
    pub fn new(max_count: u32) -> Self {
        Self {
            max_count: max_count as usize,
            idle: Mutex::default(),
        }
    }

    /// The latest with these settings, so that those beyond the need expire.
    pub fn take(&self, settings: &RunSettings) -> Option<S> {
        let mut idle = lock(&self.idle);
        let index = idle.iter().rposition(|idle| idle.settings == *settings)?;
        Some(idle.remove(index).sandbox)
    }

    pub fn count(&self) -> usize {
        lock(&self.idle).len()
    }

    /// Takes from `room` what the sandboxes need, the latest first. Returns those that have expired
    /// or don't fit.
    pub fn evict(&self, now: Instant, room: &mut Room) -> Vec<S> {
        let mut idle = lock(&self.idle);
        let mut stays = |idle: &Idle<S>| now < idle.since + MAX_IDLE_TIME && room.take(idle.memory);
        let mut evicted = Vec::new();
        for index in (0..idle.len()).rev() {
            if !stays(&idle[index]) {
                evicted.push(idle.remove(index).sandbox);
            }
        }
        evicted
    }

    /// Returns the oldest, if there are too many.
    fn keep(&self, sandbox: S, settings: RunSettings, memory: u64) -> Option<S> {
        let mut idle = lock(&self.idle);
        idle.push(Idle {
            sandbox,
            settings,
            memory,
            since: Instant::now(),
        });
        (idle.len() > self.max_count).then(|| idle.remove(0).sandbox)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings() -> RunSettings {
        RunSettings {
            key_id: "key".into(),
            secret_hash: "hash".into(),
            source: VmSource::Snapshot("snapshot".into()),
            egress: Egress::default(),
            language: Language::Python,
        }
    }

    #[test]
    fn only_a_run_with_the_same_settings_gets_a_sandbox() {
        let rewound = RewoundSandboxes::new(9);
        rewound.keep("sandbox", settings(), 1);
        let changes: [fn(&mut RunSettings); 6] = [
            |other| other.key_id.push('2'),
            |other| other.secret_hash.push('2'),
            |other| other.source = VmSource::Snapshot("other".into()),
            |other| other.source = VmSource::Template(Default::default()),
            |other| other.egress.deny.push("example.com".into()),
            |other| other.language = Language::Bash,
        ];
        for change in changes {
            let mut other = settings();
            change(&mut other);
            assert_eq!(rewound.take(&other), None);
        }
        assert_eq!(rewound.take(&settings()), Some("sandbox"));
        assert_eq!(rewound.take(&settings()), None);
    }

    #[test]
    fn the_oldest_give_way_and_all_expire() {
        let start = Instant::now();
        let rewound = RewoundSandboxes::new(3);
        let displaced = [1, 2, 3, 4].map(|sandbox| rewound.keep(sandbox, settings(), 10));
        assert_eq!(displaced, [None, None, None, Some(1)]);
        let room = |memory| Room { count: 9, memory };
        assert_eq!(rewound.evict(start, &mut room(25)), [2]);
        let later = Instant::now() + MAX_IDLE_TIME;
        assert_eq!(rewound.evict(later, &mut room(99)), [4, 3]);
    }
}
