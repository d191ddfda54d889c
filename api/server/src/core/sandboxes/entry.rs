//! One sandbox in the registry, and the lease by which a request uses its VM.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use spacelet_cluster::Fence;
use spacelet_vmm::{Async, Command, ContextConfig, KillHandle, Language, Sandbox, Usage};
use tokio::task::spawn_blocking;

use super::audit::AuditLog;
use crate::core::admission::VmPermit;
use crate::core::claims::Claim;
use crate::core::keys::Key;
use crate::core::mounts::BrokenMounts;
use crate::core::records::{SandboxRecord, SandboxState, age_cursor};
use crate::core::tokens::TokenScope;
use crate::sync::lock;
use crate::{Code, Problem, Result};

pub struct SandboxEntry {
    pub id: String,
    pub key: Arc<Key>,
    pub audit: Arc<AuditLog>,
    /// For an adapter to hold from reading a guest's file until it has written it back.
    pub edit_lock: tokio::sync::Mutex<()>,
    /// In a cluster, the right to store the sandbox.
    pub(super) fence: Option<Fence>,
    pub(super) broken_mounts: BrokenMounts,
    inner: Mutex<EntryState>,
    /// Held through each change of the sandbox's state or record.
    pub(super) change_lock: tokio::sync::Mutex<()>,
    /// Whether a maintenance task is working on this sandbox.
    pub(super) is_in_maintenance: AtomicBool,
}

/// What a sandbox's first VM needs, and so is made before its entry.
#[derive(Default)]
pub(super) struct SandboxParts {
    pub audit: Arc<AuditLog>,
    pub claims: Vec<Claim>,
    pub broken_mounts: BrokenMounts,
}

pub(super) struct EntryState {
    pub record: SandboxRecord,
    /// `None` unless the VM runs and may be leased.
    pub vm: Option<(Arc<Vm>, VmPermit)>,
    /// Can kill the VM even while a pause has taken it out of `vm`.
    pub kill_handle: Option<KillHandle>,
    /// Of the latest VM that was started from a save, which may not be in `vm` yet.
    pub starting: Option<KillHandle>,
    /// Set as soon as removal is requested, so that the guest's end is not recorded as a loss.
    pub is_being_removed: bool,
    /// Set if its creation has failed, so that maintenance goes on trying to remove it.
    pub is_unwanted: bool,
    /// Whether this entry is no longer in use, because the sandbox is removed or released.
    pub is_removed: bool,
    is_released: bool,
    /// Whether it has saves that a cluster may lack.
    pub has_new_saves: bool,
    /// Whether the record on disk may be older than `record`.
    pub is_dirty: bool,
    /// On the sources of the sandbox's mounts, until it is removed.
    pub claims: Vec<Claim>,
    lease_count: usize,
    last_used: Instant,
    /// Also counts requests that need no VM.
    last_requested: Instant,
}

/// Dropping a sandbox blocks for a moment, so this wrapper drops it on a blocking thread.
pub(super) struct Vm(Option<Sandbox<Async>>);

/// A running sandbox. A leased sandbox is never idle, so keep the lease as long as a stream is open.
/// The sandbox can still be paused or removed, and calls then fail as `Paused` or `NotFound`.
pub struct Lease {
    pub entry: Arc<SandboxEntry>,
    vm: Arc<Vm>,
}

pub(super) fn not_found(id: &str) -> Problem {
    Code::NotFound.because(format!("the sandbox {id:?} was not found"))
}

pub(super) fn moved(id: &str) -> Problem {
    Code::Unavailable.because(format!("the sandbox {id} is moving to another server"))
}

impl SandboxEntry {
    pub(super) fn new(
        key: Arc<Key>,
        record: SandboxRecord,
        parts: SandboxParts,
        fence: Option<Fence>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: record.id.clone(),
            key,
            audit: parts.audit,
            fence,
            broken_mounts: parts.broken_mounts,
            edit_lock: Default::default(),
            inner: Mutex::new(EntryState {
                record,
                vm: None,
                kill_handle: None,
                starting: None,
                is_being_removed: false,
                is_unwanted: false,
                is_released: false,
                has_new_saves: false,
                is_removed: false,
                is_dirty: false,
                claims: parts.claims,
                last_requested: Instant::now(),
                lease_count: 0,
                last_used: Instant::now(),
            }),
            change_lock: Default::default(),
            is_in_maintenance: AtomicBool::new(false),
        })
    }

    /// A copy of the current record.
    pub fn record(&self) -> SandboxRecord {
        self.read(SandboxRecord::clone)
    }

    pub fn read<T>(&self, select: impl FnOnce(&SandboxRecord) -> T) -> T {
        select(&self.inner().record)
    }

    pub fn state(&self) -> SandboxState {
        self.read(|record| record.state)
    }

    /// Sorts sandboxes by age, for use as a list's cursor.
    pub fn cursor(&self) -> String {
        age_cursor(self.read(|record| record.created_at), &self.id)
    }

    /// `None` unless `token` is one of this sandbox's tokens.
    pub fn scope_of(&self, token: &str) -> Option<TokenScope> {
        self.read(|record| record.tokens.scope_of(token))
    }

    /// What the host measures of the running VM. This call doesn't reset the idle timer.
    pub async fn usage(&self) -> Result<Usage> {
        let vm = self.vm().ok_or_else(|| self.not_running_error())?;
        Ok(vm.usage().await?)
    }

    /// Whether this server no longer holds the sandbox.
    pub fn is_released(&self) -> bool {
        self.inner().is_released
    }

    pub(super) fn mark_released(&self) {
        let mut inner = self.inner();
        inner.is_released = true;
        inner.is_removed = true;
    }

    pub(super) fn mark_requested(&self) {
        self.inner().last_requested = Instant::now();
    }

    pub(super) fn time_unused(&self) -> Duration {
        let inner = self.inner();
        inner.last_used.max(inner.last_requested).elapsed()
    }

    /// For every VM that it may have.
    pub(super) fn kill_handles(&self) -> Vec<KillHandle> {
        let inner = self.inner();
        inner
            .kill_handle
            .iter()
            .chain(&inner.starting)
            .cloned()
            .collect()
    }

    pub(super) fn inner(&self) -> MutexGuard<'_, EntryState> {
        lock(&self.inner)
    }

    pub(super) fn attach_vm(&self, sandbox: Sandbox<Async>, permit: VmPermit) {
        self.inner().set_vm(sandbox, permit);
        self.count_disk_layers();
    }

    /// Changes the record and the VM in one step, and returns the old VM. The new VM takes that
    /// one's permit, or else `permit`.
    pub(super) fn replace_vm(
        &self,
        record: SandboxRecord,
        sandbox: Sandbox<Async>,
        permit: Option<VmPermit>,
    ) -> Option<Arc<Vm>> {
        let mut inner = self.inner();
        let (old_vm, old_permit) = inner.vm.take().unzip();
        inner.set_vm(sandbox, old_permit.or(permit)?);
        inner.record = record;
        inner.is_dirty = true;
        drop(inner);
        self.count_disk_layers();
        old_vm
    }

    /// Kills the VM, even if requests still hold leases on it.
    pub(super) async fn kill_vm(&self) -> Result<()> {
        let running = self.inner().vm.take();
        if let Some((vm, _permit)) = running {
            spawn_blocking(move || vm.kill()).await?;
        }
        Ok(())
    }

    /// Counts the VM's frozen disk layers in the ledger. Each fork and snapshot changes them.
    pub(super) fn count_disk_layers(&self) {
        if let Some((vm, permit)) = &mut self.inner().vm {
            permit.disk.set_layers(&self.id, vm.disk_layers());
        }
    }

    /// The VM, without a lease.
    pub(super) fn vm(&self) -> Option<Arc<Vm>> {
        Some(self.inner().vm.as_ref()?.0.clone())
    }

    /// Whether the entry still holds a VM whose guest has ended.
    pub(super) fn guest_has_ended(&self) -> bool {
        self.vm().is_some_and(|vm| vm.has_ended())
    }

    pub(super) fn try_lease(self: &Arc<Self>) -> Option<Lease> {
        let mut inner = self.inner();
        let vm = inner.vm.as_ref()?.0.clone();
        inner.lease_count += 1;
        Some(Lease {
            entry: self.clone(),
            vm,
        })
    }

    pub(super) fn is_dirty(&self) -> bool {
        let inner = self.inner();
        inner.is_dirty && !inner.is_removed
    }

    pub(super) fn check_not_removed(&self) -> Result<()> {
        let is_removed = self.inner().is_removed;
        if is_removed {
            return Err(self.not_running_error());
        }
        Ok(())
    }

    /// Says why the sandbox has no VM.
    pub(super) fn not_running_error(&self) -> Problem {
        let inner = self.inner();
        match inner.record.state {
            _ if inner.is_released => moved(&self.id),
            _ if inner.is_being_removed || inner.is_removed => not_found(&self.id),
            SandboxState::Lost => inner.record.lost_error(),
            _ => Code::Paused.because(format!(
                "the sandbox {} is paused; resume it first",
                self.id
            )),
        }
    }
}

impl EntryState {
    fn set_vm(&mut self, sandbox: Sandbox<Async>, permit: VmPermit) {
        self.kill_handle = Some(sandbox.kill_handle());
        self.vm = Some((Arc::new(Vm(Some(sandbox))), permit));
        self.last_used = Instant::now();
    }

    /// Whether the VM runs, and has had no lease for its whole idle timeout.
    pub fn is_idle(&self) -> bool {
        let timeout = self
            .record
            .lifetime
            .idle_timeout_ms
            .map(Duration::from_millis);
        self.vm.is_some()
            && self.lease_count == 0
            && timeout.is_some_and(|timeout| self.last_used.elapsed() >= timeout)
    }
}

impl Deref for Vm {
    type Target = Sandbox<Async>;

    fn deref(&self) -> &Sandbox<Async> {
        self.0.as_ref().expect("only `drop` takes the sandbox")
    }
}

impl Drop for Vm {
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

    /// A command with the sandbox's variables, and then `extra_env`.
    pub fn command(&self, program: &str, extra_env: BTreeMap<String, String>) -> Command {
        let mut command = Command::new(program);
        for (name, value) in self.env().into_iter().chain(extra_env) {
            command = command.env(name, value);
        }
        command
    }

    /// A context's settings with the sandbox's variables, and then `extra_env`.
    pub fn context_config(
        &self,
        language: Language,
        extra_env: BTreeMap<String, String>,
    ) -> ContextConfig {
        let mut config = ContextConfig::new(language);
        for (name, value) in self.env().into_iter().chain(extra_env) {
            config = config.env(name, value);
        }
        config
    }
}

impl Deref for Lease {
    type Target = Sandbox<Async>;

    fn deref(&self) -> &Sandbox<Async> {
        &self.vm
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut inner = self.entry.inner();
        inner.lease_count -= 1;
        inner.last_used = Instant::now();
    }
}
