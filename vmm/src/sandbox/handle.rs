//! The handle on a sandbox, and its operations on programs, folders and ports.

use std::fmt;
use std::io::{Read, Write};
use std::marker::PhantomData;
use std::mem;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, StopReason, lock};
use spacelet_protocol::control::Request;
use spacelet_proxy::{Denial, Event, Network, Policy};
use spacelet_worker::messages::PHASES;
use spacelet_worker::supervisor::Worker;
use tracing::Instrument;

use super::call::ControlCall;
use super::download::{DownloadLimits, download};
use super::guest::{Guest, upgrade_for_task};
use super::mode::{Async, Blocking, Mode, Wait, block_on, sandbox_dropped};
use super::program::{Language, Outcome, Output, Program};
use super::run::run;
use super::transfer::Transfer;
use super::upload::{UploadPlan, write_file};
use super::{inbound, mounting};
use crate::mount::Mount;
use crate::network::Egress;
use crate::saving::SnapshotChain;
use crate::util::unix_time;

/// A microVM of its own, in a jailed process, whose only way out is a proxy that denies by default.
///
/// Every method can be called from any thread at any time, though programs and whole-folder
/// transfers take turns. Methods block, or after [`into_async`](Self::into_async) return futures.
///
/// Dropping it discards the machine and its disk, whatever handles are left. Once the guest has
/// ended, operations fail with [`Error::Stopped`](crate::Error::Stopped).
#[derive(Debug)]
pub struct Sandbox<M: Mode = Blocking> {
    pub(super) state: Arc<SandboxState>,
    /// Dropped after `state`, so it acts only if an operation still holds the guest. That operation
    /// then fails, and releases the guest.
    kill_on_drop: KillOnDrop,
    mode: PhantomData<M>,
}

/// What a sandbox shares with its operations under way.
#[derive(Debug)]
pub(super) struct SandboxState {
    pub(super) guest: Arc<Guest>,
    pub(super) egress: Egress,
    pub(super) settings: InheritedSettings,
    pub(super) requested_at: Instant,
    pub(super) disk_size: u64,
    /// Replaced only during a [`ControlCall`].
    pub(super) chain: Mutex<Arc<SnapshotChain>>,
    /// The chain that it was restored from. It is unset if the sandbox was booted.
    pub(super) origin: Weak<SnapshotChain>,
    /// Set while the worker may have frozen a layer of the disk that `chain` lacks.
    pub(super) is_capturing: AtomicBool,
    /// How long the programs stood still for the latest fork or save.
    pub(super) last_pause: Mutex<Option<Duration>>,
}

impl SandboxState {
    pub(super) fn chain(&self) -> Arc<SnapshotChain> {
        lock(&self.chain).clone()
    }

    /// Begins an operation that blocks its thread, after the operations before it have ended.
    pub(super) async fn control(&self) -> ControlCall {
        ControlCall::begin(&self.guest, Wait::Block).await
    }
}

type AuditSink = Arc<dyn Fn(&Event) + Send + Sync>;

/// The settings that a sandbox passes on to its forks, beside its policy.
#[derive(Clone, Default)]
pub(super) struct InheritedSettings {
    pub(super) audit: Option<AuditSink>,
    pub(super) network: Option<Arc<dyn Network>>,
    pub(super) language: Option<Language>,
    /// In the order of their paths, so that a mount inside another comes after it.
    pub(super) mounts: Vec<Mount>,
}

impl fmt::Debug for InheritedSettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("InheritedSettings")
            .finish_non_exhaustive()
    }
}

/// Ends a sandbox from any thread, without keeping it alive. From [`Sandbox::kill_handle`].
#[derive(Debug, Clone)]
pub struct KillHandle(Weak<Guest>);

impl KillHandle {
    /// As [`Sandbox::kill`]. It does nothing once the sandbox has been dropped.
    pub fn kill(&self) {
        if let Some(guest) = self.0.upgrade() {
            guest.end(StopReason::Killed);
        }
    }

    /// Stops the guest where it is, or lets it go on. Nothing is saved. The timeouts of calls keep
    /// running meanwhile, and one that ends may end the sandbox.
    pub fn set_suspended(&self, is_suspended: bool) {
        if let Some(guest) = self.0.upgrade() {
            guest.worker().set_suspended(is_suspended);
        }
    }

    /// Gives the guest a new server for a mount that it has, as after a resume. This blocks.
    pub fn remount(&self, mount: &Mount) -> Result<()> {
        match self.0.upgrade() {
            Some(guest) => block_on(mounting::attach(&guest, std::slice::from_ref(mount))),
            None => Ok(()),
        }
    }
}

#[derive(Debug)]
struct KillOnDrop(KillHandle);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill();
    }
}

/// How long a sandbox took to start, counted from the request for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timings {
    /// Until the guest, running in its jailed process, caused its first exit.
    pub restore: Duration,
    /// Until the host had read guest-init's report that randomness and the clock were renewed,
    /// which it does during the first operation. `None` before that, and after a rewind.
    pub first_reply: Option<Duration>,
}

impl Sandbox {
    /// Runs `program` to its end, writing its output as it comes. What can be read from `stdin`
    /// follows the program's own [`input`](Program::input).
    ///
    /// A sink that blocks holds the program up, and it is still killed at its deadline. If a sink
    /// fails, the program is killed and that error is returned.
    pub fn stream(
        &self,
        program: &Program,
        stdin: Option<BorrowedFd<'_>>,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<Outcome> {
        let SandboxState { guest, egress, .. } = &*self.state;
        let sinks: [&mut dyn Write; 2] = [stdout, stderr];
        block_on(run(
            guest,
            &egress.proxy,
            Wait::Block,
            program,
            stdin,
            sinks,
        ))
    }

    /// Writes a file in the sandbox, whole or not at all, and makes its parent folders.
    /// A relative path starts at the working folder.
    pub fn write_file(&self, guest_path: impl AsRef<Path>, contents: impl Read) -> Result<()> {
        let path = guest_path.as_ref();
        let now = unix_time().as_secs() as i64;
        let action = format!("read the contents for {path:?}");
        let call = block_on(self.state.control());
        block_on(write_file(&call, path, 0o644, now, contents, &action))
    }

    /// Drops the sandbox, and waits until the host has torn it down. A plain drop doesn't wait.
    pub fn discard(self) {
        self.worker().kill_and_wait();
    }

    /// The same sandbox, with methods that return futures.
    pub fn into_async(self) -> Sandbox<Async> {
        self.into_mode()
    }

    pub(super) fn new(state: SandboxState) -> Self {
        Self {
            kill_on_drop: KillOnDrop(KillHandle(Arc::downgrade(&state.guest))),
            state: Arc::new(state),
            mode: PhantomData,
        }
    }

    pub(super) fn into_mode<M: Mode>(self) -> Sandbox<M> {
        Sandbox {
            state: self.state,
            kill_on_drop: self.kill_on_drop,
            mode: PhantomData,
        }
    }
}

impl<M: Mode> Sandbox<M> {
    /// Does `work` in the sandbox's span, on a thread that it may block: the caller's own, unless
    /// the caller is async.
    pub(super) fn offload<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&SandboxState) -> Result<T> + Send + 'static,
    ) -> M::Result<'static, T> {
        // Weak, since a future that is never polled must not keep the sandbox alive.
        let state = Arc::downgrade(&self.state);
        M::drive(M::WAIT.run_blocking(move || {
            let state = state.upgrade().ok_or_else(sandbox_dropped)?;
            block_on(work(&state).instrument(state.guest.span().clone()))
        }))
    }

    pub(crate) fn worker(&self) -> &Worker {
        self.state.guest.worker()
    }

    /// Runs `program` to its end, and collects its output. All that it started ends with it.
    ///
    /// A sandbox's first program finds Python or Node running already; later ones start it anew.
    /// Dropping the future of an async call doesn't stop the program.
    pub fn run(&self, program: &Program) -> M::Result<'static, Output> {
        let guest = Arc::downgrade(&self.state.guest);
        let proxy = self.state.egress.proxy.clone();
        let program = program.clone();
        M::drive(M::WAIT.run_detached(async move {
            let guest = upgrade_for_task(&guest)?;
            let mut stdout = Vec::new();
            let mut stderr = Vec::new();
            let sinks = [&mut stdout, &mut stderr];
            let outcome = run(&guest, &proxy, M::WAIT, &program, None, sinks).await?;
            Ok(Output {
                outcome,
                stdout,
                stderr,
            })
        }))
    }

    /// Sends a signal to the running program's process group, if a program is running.
    pub fn signal(&self, signal: i32) -> M::Result<'static, ()> {
        self.offload(async move |state| {
            let call = ControlCall::send_only(&state.guest, Wait::Block);
            call.send(&Request::Signal(signal)).await
        })
    }

    /// The random name that this sandbox has in audit events and in its `tracing` span.
    pub fn id(&self) -> &str {
        &self.state.guest.id
    }

    /// Replaces the network policy, and resets open connections that the new one doesn't allow.
    pub fn set_policy(&self, policy: impl Into<Arc<Policy>>) {
        self.state.egress.proxy.set_policy(policy);
    }

    /// Takes the first 100 distinct connections and requests that were denied, as in
    /// [`Outcome::denied`], since the last call of this or the end of the last program.
    pub fn take_denials(&self) -> Vec<Denial> {
        self.state.egress.proxy.take_denials()
    }

    /// Opens a stream to a TCP port on which a program listens, at `localhost` or any address.
    /// If none does, the error is [`Error::Guest`](crate::Error::Guest) with `ConnectionRefused`.
    ///
    /// A half-close passes both ways. A reset, or the sandbox's end, reads as a plain end.
    pub fn connect(&self, port: u16) -> M::Result<'static, UnixStream> {
        self.offload(async move |state| inbound::connect(state.guest.worker(), port))
    }

    /// Opens a stream to a vsock port of the guest. If nothing listens there, it ends at once.
    pub fn connect_vsock(&self, port: u32) -> M::Result<'static, UnixStream> {
        self.offload(async move |state| {
            let (ours, theirs) = UnixStream::pair().during("create a socket pair")?;
            state
                .guest
                .worker()
                .connect(port, theirs)
                .during("reach the sandbox")?;
            Ok(ours)
        })
    }

    /// Ends the guest, whatever it is doing.
    pub fn kill(&self) {
        self.state.guest.end(StopReason::Killed);
    }

    /// Whether the guest has ended, for any reason. It never waits.
    pub fn has_ended(&self) -> bool {
        self.worker().has_ended()
    }

    /// A handle with which another thread can [`kill`](Self::kill) this sandbox.
    pub fn kill_handle(&self) -> KillHandle {
        self.kill_on_drop.0.clone()
    }

    /// Copies a file, or a folder with all that it holds, to `guest_path`.
    ///
    /// In a folder, a link to a file in the same folder is copied as that file. Other links,
    /// pipes, sockets and devices are skipped.
    pub fn upload(
        &self,
        host_path: impl AsRef<Path>,
        guest_path: impl AsRef<Path>,
    ) -> M::Result<'static, Transfer> {
        let host_path = host_path.as_ref().to_owned();
        let guest_path = guest_path.as_ref().to_owned();
        self.offload(async move |state| {
            let plan = UploadPlan::new(&host_path, &guest_path, state.disk_size)?;
            plan.send(&state.control().await).await
        })
    }

    /// Notes what the working folder holds now, for [`download_changes`](Self::download_changes).
    pub fn mark_files(&self) -> M::Result<'static, ()> {
        self.offload(async |state| state.control().await.perform(&Request::MarkFiles).await)
    }

    /// Copies what was made or changed there since [`mark_files`](Self::mark_files)
    /// into `host_folder`, which is made if need be and may not be below a writable mount. Tools' own folders are left out: `.cache`,
    /// `.local`, `.npm` and `__pycache__`.
    ///
    /// Only plain files and folders are written, never executable and never outside that folder.
    /// Links, special files and `.git` folders are skipped. Past `limits`, or if the host can't
    /// write a file, the sandbox is ended; the files before that one stay, each whole.
    pub fn download_changes(
        &self,
        host_folder: impl AsRef<Path>,
        limits: DownloadLimits,
    ) -> M::Result<'static, Transfer> {
        let folder = host_folder.as_ref().to_owned();
        self.offload(async move |state| {
            let mounts = &state.settings.mounts;
            if mounts.iter().any(|mount| mount.can_redirect(&folder)) {
                let problem =
                    "is in a writable mount, where the sandbox could put a link in its place";
                return Err(Error::invalid(format!("the folder {folder:?}"), problem));
            }
            download(&state.guest, &folder, limits).await
        })
    }

    /// How long the start took. It waits until the guest is running.
    pub fn timings(&self) -> M::Result<'static, Timings> {
        self.offload(async |state| {
            let start = state.requested_at;
            let restore = state.guest.worker().time_to_first_exit(start)?;
            let control = state.guest.control();
            let resumed_at = control.resumed_at.get().filter(|_| control.rewinds == 0);
            Ok(Timings {
                restore,
                first_reply: resumed_at.map(|time| time.saturating_duration_since(start)),
            })
        })
    }

    /// The name and length of each phase of the start, in order, up to the mapping of the pages
    /// that the guest is expected to touch. It waits for that. The names may change in any release.
    pub fn phases(&self) -> M::Result<'static, Vec<(&'static str, Duration)>> {
        self.offload(async |state| {
            let ends = state.guest.worker().phase_ends(state.requested_at)?;
            let mut start = Duration::ZERO;
            let lengths = ends.map(|end| end.saturating_sub(mem::replace(&mut start, end)));
            Ok(PHASES.into_iter().zip(lengths).collect())
        })
    }
}
