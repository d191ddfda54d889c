//! Forks, saves and pauses a running sandbox.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, StopReason, lock};
use spacelet_protocol::control::Request;
use spacelet_worker::supervisor::{FileBacking, UncheckedCapture};
use tracing::debug;

use super::builder::SandboxBuilder;
use super::call::ControlCall;
use super::handle::{Sandbox, SandboxState};
use super::mode::{Mode, Wait};
use super::timeouts::{Timeouts, default_deadline};
use crate::saving::{SandboxSource, SnapshotChain, Store};

const MAX_FORKS: usize = 1024;
/// The guest may have to write out as much as its whole memory.
const SYNC_TIMEOUT: Duration = Duration::from_secs(1800);

impl<M: Mode> Sandbox<M> {
    /// Starts `count` copies of this sandbox, up to 1024, with its memory, processes and files,
    /// and with its policy, audit sink, network and mounts. It goes on too, and each may outlive
    /// the others.
    ///
    /// Each copy has its own id, and fresh randomness in its kernel, OpenSSL and Node's `crypto`.
    /// Other generators of a running program continue alike in all. Connections to the outside are
    /// reset in the copies. Like the other ways to copy a sandbox, it first waits for a
    /// [`run`](Self::run) to end.
    pub fn fork(&self, count: usize) -> M::Result<'static, Vec<Self>> {
        self.offload(async move |state| {
            if count > MAX_FORKS {
                let problem = format!("is {count}, but must be at most {MAX_FORKS}");
                return Err(Error::invalid("the number of children", problem));
            }
            let requested_at = Instant::now();
            let source = state.capture(FileBacking::Memory).await?;
            let start_child = |_| {
                let policy = state.egress.proxy.policy();
                let mut builder = SandboxBuilder::new(source.clone()).policy(policy);
                builder.settings = state.settings.clone();
                let child = builder.start_copy(requested_at)?;
                debug!(child = %child.id(), "forked the sandbox");
                Ok(child.into_mode())
            };
            (0..count).map(start_child).collect()
        })
    }

    /// Writes a snapshot of this sandbox to `store`, and goes on.
    ///
    /// It replaces what had that name, whole or not at all, and is on disk when this returns.
    pub fn save(&self, store: &Store, name: &str) -> M::Result<'static, ()> {
        let store = store.clone();
        let name = name.to_owned();
        self.offload(async move |state| {
            // A bad name fails here, before the guest is frozen.
            store.path(&name)?;
            let source = state.capture(FileBacking::Disk).await?;
            store.put(&name, &state.guest.id, &source)
        })
    }

    /// As [`save`](Self::save), but the sandbox does nothing more, and ends with
    /// [`StopReason::Paused`]. [`Store::resume`] continues it. If the save fails, it goes on here.
    pub fn pause(&self, store: &Store, name: &str) -> M::Result<'static, ()> {
        let store = store.clone();
        let name = name.to_owned();
        self.offload(async move |state| {
            store.path(&name)?;
            let (frozen, capture) = state.freeze_and_capture(FileBacking::Disk).await?;
            let source = state.add_layers(capture);
            let saved = source.and_then(|source| store.put(&name, &state.guest.id, &source));
            if saved.is_ok() {
                state.guest.end(StopReason::Paused);
            } else {
                frozen.thaw().await?;
            }
            saved
        })
    }

    /// Writes the disk of a sandbox whose guest [has ended](Self::has_ended) to `store`, from
    /// where only [`Store::recover`] can start it.
    ///
    /// The disk is as after a power cut: it has what was synced, and what was written more than
    /// about half a minute before the end. It can't be saved if the worker process was killed.
    pub fn save_disk(&self, store: &Store, name: &str) -> M::Result<'static, ()> {
        let store = store.clone();
        let name = name.to_owned();
        self.offload(async move |state| {
            store.put_disk(&name, &state.guest.id, &state.final_disk().await?)
        })
    }

    /// Captures the sandbox in memory, and gives the result to `wrap`.
    pub(crate) fn capture<T: Send + 'static>(
        &self,
        wrap: fn(SandboxSource) -> T,
    ) -> M::Result<'static, T> {
        self.offload(async move |state| state.capture(FileBacking::Memory).await.map(wrap))
    }

    /// How long its programs stood still for its latest fork or save, if it has had one.
    pub fn last_pause(&self) -> Option<Duration> {
        *lock(&self.state.last_pause)
    }
}

/// A paused guest whose programs are frozen. No other operation can use its control connection.
struct FrozenGuest<'a> {
    state: &'a SandboxState,
    call: ControlCall,
    since: Instant,
}

impl FrozenGuest<'_> {
    async fn thaw(&self) -> Result<()> {
        self.call.send(&Request::Thaw).await?;
        self.state.guest.worker().resume()?;
        self.call.receive_done().await?;
        *lock(&self.state.last_pause) = Some(self.since.elapsed());
        Ok(())
    }
}

impl SandboxState {
    async fn capture(&self, backing: FileBacking) -> Result<SandboxSource> {
        let (frozen, capture) = self.freeze_and_capture(backing).await?;
        let thawed = frozen.thaw().await;
        // The layers are added even if the thaw failed, since the disk has a new top layer.
        thawed.and(self.add_layers(capture))
    }

    /// A capture on disk becomes a saved sandbox, whose files must be whole without its memory. So
    /// the guest syncs its disk first.
    async fn freeze_and_capture(
        &self,
        backing: FileBacking,
    ) -> Result<(FrozenGuest<'_>, UncheckedCapture)> {
        let worker = self.guest.worker();
        let mut call = self.control().await;
        self.guest
            .wait_for_resume(Wait::Block, default_deadline())
            .await?;
        worker.check_alive()?;
        let chain = self.chain().compacted(&worker.zygote, backing)?;
        if let Some(files) = chain.files() {
            worker.replace_disk_layers(files)?;
        }
        *lock(&self.chain) = Arc::new(chain);
        let files = worker.prepare_capture(backing)?;
        let sync = backing == FileBacking::Disk;
        if sync {
            self.check_free_space()?;
            call.timeouts.per_message = Some(SYNC_TIMEOUT);
        }

        let since = Instant::now();
        call.perform(&Request::Freeze { sync }).await?;
        call.timeouts = Timeouts::DEFAULT;
        let frozen = FrozenGuest {
            state: self,
            call,
            since,
        };
        self.is_capturing.store(true, Ordering::SeqCst);
        match worker.capture(files) {
            Ok(capture) => Ok((frozen, capture)),
            Err(error) => {
                // A worker that outlives a failed capture has frozen no layer.
                self.is_capturing
                    .store(worker.has_ended(), Ordering::SeqCst);
                frozen.thaw().await.and(Err(error))
            }
        }
    }

    async fn final_disk(&self) -> Result<SnapshotChain> {
        const ACTION: &str = "save the sandbox's disk";
        let worker = self.guest.worker();
        if !worker.has_ended() {
            return Err(Error::invalid(
                "the sandbox",
                "is still running; use `save`",
            ));
        }
        let _guard = self.guest.control_lock.lock().await;
        if self.is_capturing.load(Ordering::SeqCst) {
            return Err(io::Error::other("it ended while it was being copied")).during(ACTION);
        }
        let chain = self.chain();
        if !chain.base.has_journal().during(ACTION)? {
            let cause = "an earlier release made it without a journal, so it may be corrupt";
            return Err(io::Error::other(cause)).during(ACTION);
        }
        let (top, extents) = worker.final_layer(self.disk_size).during(ACTION)?;
        chain.disk_only(top, extents)
    }

    /// Linux drops dirty pages when writeback fails, so the host's free space is checked before the
    /// guest is asked to sync.
    fn check_free_space(&self) -> Result<()> {
        let worker = self.guest.worker();
        let folder = &worker.zygote.layer_folder;
        // Inherited memory may hold dirty pages too. Each page may be written twice: to the guest's
        // disk, and into the capture.
        let memory = worker.own_memory()? + self.chain().memory.live_bytes();
        spacelet_store::check_free_space(folder, 2 * memory)
            .during(format_args!("save the sandbox by way of {folder:?}"))
    }

    /// Adds the captured layers to this sandbox's own, and returns the source of its copies.
    fn add_layers(&self, capture: UncheckedCapture) -> Result<SandboxSource> {
        let chain = self.chain();
        let (own, copies) = capture
            .check(chain.base.memory_size, self.disk_size)
            .during("use what the worker process captured")
            .and_then(|captured| chain.split_capture(captured))
            // After a failure here, the contents of the disk's layers are unknown.
            .map_err(|error| self.guest.end(StopReason::HostFailure(error.to_string())))?;
        *lock(&self.chain) = Arc::new(own);
        self.is_capturing.store(false, Ordering::SeqCst);
        let zygote = self.guest.worker().zygote.clone();
        let gateway = self.egress.gateway.clone();
        Ok(SandboxSource::new(zygote, gateway, copies.with_index()?))
    }
}
