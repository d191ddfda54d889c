//! One sandbox on record, and the loan of its VM to a request.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use spacelet_vmm::{Async, Command, ContextConfig, KillHandle, Language, Sandbox, internal};

use super::audit::AuditLog;
use super::record::{Record, State};
use super::tokens::Reach;
use crate::admission::Seat;
use crate::{Code, Key, Problem, lock};

pub struct Entry {
    pub id: String,
    pub key: Arc<Key>,
    pub audit: Arc<AuditLog>,
    pub(super) now: Mutex<Now>,
    /// Held through each change of its state or its record.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// Whether the server's clock has a task at work on it.
    pub(super) is_tended: AtomicBool,
}

pub(super) struct Now {
    pub record: Record,
    /// `None` unless it runs and may be lent.
    pub machine: Option<(Arc<Machine>, Seat)>,
    /// Reaches its VM even while a pause has that.
    pub kill: Option<KillHandle>,
    /// Set from the request on, so that the end of its guest is not taken for a loss.
    pub is_being_removed: bool,
    pub is_removed: bool,
    /// Whether the record on disk may be older than this one.
    pub is_unstored: bool,
    leases: usize,
    last_used: Instant,
}

/// Dropping a sandbox blocks for a moment, so this does it on a thread that may.
pub(super) struct Machine(Option<Sandbox<Async>>);

/// A running sandbox. It isn't idle while this lasts, so keep it as long as a stream is open.
/// It can still be paused or removed, and its calls then fail as `Paused` or `NotFound`.
pub struct Lease {
    pub entry: Arc<Entry>,
    machine: Arc<Machine>,
}

impl Entry {
    pub(super) fn new(key: Arc<Key>, record: Record, audit: Arc<AuditLog>) -> Arc<Self> {
        Arc::new(Self {
            id: record.id.clone(),
            key,
            audit,
            now: Mutex::new(Now {
                record,
                machine: None,
                kill: None,
                is_being_removed: false,
                is_removed: false,
                is_unstored: false,
                leases: 0,
                last_used: Instant::now(),
            }),
            turn: Default::default(),
            is_tended: AtomicBool::new(false),
        })
    }

    /// All that is known of it, as of now.
    pub fn record(&self) -> Record {
        self.read(Record::clone)
    }

    pub fn read<T>(&self, pick: impl FnOnce(&Record) -> T) -> T {
        pick(&lock(&self.now).record)
    }

    pub fn state(&self) -> State {
        self.read(|record| record.state)
    }

    pub fn reach_of(&self, token: &str) -> Option<Reach> {
        self.read(|record| record.tokens.reach_of(token))
    }

    pub(super) fn install(&self, sandbox: Sandbox<Async>, seat: Seat) {
        let mut now = lock(&self.now);
        now.kill = Some(sandbox.kill_handle());
        now.machine = Some((Arc::new(Machine(Some(sandbox))), seat));
        now.last_used = Instant::now();
        drop(now);
        self.count_layers();
    }

    /// Counts the layers that its VM stands on against the disk. Each copy of it changes them.
    pub(super) fn count_layers(&self) {
        if let Some((machine, seat)) = &mut lock(&self.now).machine {
            seat.disk
                .set_layers(&self.id, internal::disk_layers(machine));
        }
    }

    /// Its VM, without counting as a use.
    pub(super) fn machine(&self) -> Option<Arc<Machine>> {
        Some(lock(&self.now).machine.as_ref()?.0.clone())
    }

    /// Whether it still has a VM whose guest has ended.
    pub(super) fn has_ended(&self) -> bool {
        self.machine().is_some_and(|machine| machine.has_ended())
    }

    pub(super) fn lend(self: &Arc<Self>) -> Option<Lease> {
        let mut now = lock(&self.now);
        let machine = now.machine.as_ref()?.0.clone();
        now.leases += 1;
        let entry = self.clone();
        Some(Lease { entry, machine })
    }

    /// Why it has no VM.
    pub(super) fn absence(&self) -> Problem {
        let (now, id) = (lock(&self.now), &self.id);
        match now.record.state {
            _ if now.is_being_removed || now.is_removed => super::unknown(id),
            State::Lost => now.record.loss(),
            _ => Code::Paused.because(format!("the sandbox {id} is paused; resume it first")),
        }
    }
}

impl Now {
    pub(super) fn is_idle(&self) -> bool {
        let limit = self
            .record
            .lifetime
            .idle_timeout_ms
            .map(Duration::from_millis);
        self.leases == 0 && limit.is_some_and(|limit| self.last_used.elapsed() >= limit)
    }
}

impl Deref for Machine {
    type Target = Sandbox<Async>;

    fn deref(&self) -> &Sandbox<Async> {
        self.0.as_ref().expect("it is taken only by drop")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let sandbox = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(|| drop(sandbox));
        }
    }
}

impl Lease {
    /// The variables that the sandbox was created with.
    pub fn env(&self) -> BTreeMap<String, String> {
        self.entry.read(|record| record.env.clone())
    }

    /// A command with those variables.
    pub fn command(&self, program: &str) -> Command {
        (self.env().iter()).fold(Command::new(program), |it, (name, value)| {
            it.env(name, value)
        })
    }

    /// A context's settings with those variables.
    pub fn context_config(&self, language: Language) -> ContextConfig {
        (self.env().iter()).fold(language.into(), |it: ContextConfig, (name, value)| {
            it.env(name, value)
        })
    }
}

impl Deref for Lease {
    type Target = Sandbox<Async>;

    fn deref(&self) -> &Sandbox<Async> {
        &self.machine
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut now = lock(&self.entry.now);
        now.leases -= 1;
        now.last_used = Instant::now();
    }
}
