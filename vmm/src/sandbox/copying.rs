//! Forks, saves and pauses a running sandbox.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, lock};
use spacelet_protocol::{Reply, Request};
use spacelet_worker::supervisor::{Medium, Written};

use super::channel::{PATIENCE, Turn};
use super::{Inner, Mode, Sandbox, SandboxBuilder};
use crate::StopReason;
use crate::saving::{Heritage, Origin, Store, check_room};

const MOST_CHILDREN: usize = 1024;
/// The guest may have all its memory to write out.
const SYNC_PATIENCE: Duration = Duration::from_secs(1800);

impl<M: Mode> Sandbox<M> {
    /// Starts `count` copies of this sandbox, up to 1024, with its memory, processes and files,
    /// and with its policy, audit sink and network. It goes on too, and each may outlive the others.
    ///
    /// Each copy has its own id, and fresh randomness in its kernel, OpenSSL and Node's `crypto`.
    /// Other generators of a running program continue alike in all. Connections to the outside are reset in the copies.
    /// Like the other ways to copy a sandbox, it first waits for a [`run`](Self::run) to end.
    pub fn fork(&self, count: usize) -> M::Result<'static, Vec<Self>> {
        self.offload(move |inner| {
            if count > MOST_CHILDREN {
                let problem = format!("is {count}, but must be at most {MOST_CHILDREN}");
                return Err(Error::invalid("the number of children", problem));
            }
            let requested_at = Instant::now();
            let origin = inner.copy(Medium::Memory)?;
            let child = |_| {
                let mut builder =
                    SandboxBuilder::new(origin.clone()).policy(inner.egress.proxy.policy());
                builder.audit = inner.lineage.audit.clone();
                builder.network = inner.lineage.network.clone();
                builder.language = inner.lineage.language;
                Ok(builder.inherit(requested_at)?.into_mode())
            };
            (0..count).map(child).collect()
        })
    }

    /// Writes a snapshot of this sandbox to `store`, and goes on.
    ///
    /// It replaces what had that name, whole or not at all, and is on disk when this returns.
    pub fn save(&self, store: &Store, name: &str) -> M::Result<'static, ()> {
        let (store, name) = (store.clone(), name.to_owned());
        self.offload(move |inner| {
            store.path(&name)?;
            store.put(&name, &inner.id, &inner.copy(Medium::Disk)?)
        })
    }

    /// As [`save`](Self::save), but the sandbox does nothing more, and ends with
    /// [`StopReason::Paused`]. [`Store::resume`] continues it. If the save fails, it goes on here.
    pub fn pause(&self, store: &Store, name: &str) -> M::Result<'static, ()> {
        let (store, name) = (store.clone(), name.to_owned());
        self.offload(move |inner| {
            store.path(&name)?;
            let (mut hold, written) = inner.hold(Medium::Disk)?;
            let origin = inner.origin_from(written);
            match origin.and_then(|it| store.put(&name, &inner.id, &it)) {
                Ok(()) => {
                    inner.channel.end(StopReason::Paused);
                    Ok(())
                }
                Err(error) => hold.release().and(Err(error)),
            }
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
        self.offload(move |inner| store.put_disk(&name, &inner.id, &inner.final_disk()?))
    }

    /// Captures the sandbox in memory, and gives the result to `wrap`.
    pub(crate) fn capture<T: Send + 'static>(
        &self,
        wrap: fn(Origin) -> T,
    ) -> M::Result<'static, T> {
        self.offload(move |inner| inner.copy(Medium::Memory).map(wrap))
    }

    /// How long its programs stood still for its latest fork or save, if it has had one.
    pub fn last_pause(&self) -> Option<Duration> {
        *lock(&self.inner.lineage.last_hold)
    }
}

/// A guest that is paused, with its programs frozen and nothing under way on its control connection.
struct Hold<'a> {
    inner: &'a Inner,
    turn: Turn<'a>,
    since: Instant,
}

impl Hold<'_> {
    fn release(&mut self) -> Result<()> {
        self.inner.channel.send(&Request::Release)?;
        self.inner.channel.worker.proceed()?;
        if self.turn.receive_by(Instant::now() + PATIENCE)? != Reply::Done {
            return Err(self.turn.out_of_turn());
        }
        *lock(&self.inner.lineage.last_hold) = Some(self.since.elapsed());
        Ok(())
    }
}

impl Inner {
    fn copy(&self, medium: Medium) -> Result<Origin> {
        let (mut hold, written) = self.hold(medium)?;
        let released = hold.release();
        // In any case, since the disk has a new layer.
        released.and(self.origin_from(written))
    }

    /// What goes to disk is a saved sandbox, whose files must be whole without its memory.
    fn hold(&self, medium: Medium) -> Result<(Hold<'_>, Written)> {
        let (worker, mut turn) = (&self.channel.worker, self.channel.turn());
        turn.await_resume()?;
        worker.check_alive()?;
        let heritage = self.heritage().tidied(&worker.zygote, medium)?;
        worker.restack(&heritage.files().unwrap_or_default())?;
        *lock(&self.lineage.heritage) = Arc::new(heritage);
        let blanks = worker.prepare_capture(medium)?;
        let sync = medium == Medium::Disk;
        if sync {
            self.check_room()?;
        }

        let since = Instant::now();
        turn.call(
            &Request::Hold { sync },
            if sync { SYNC_PATIENCE } else { PATIENCE },
        )?;
        let mut hold = Hold {
            inner: self,
            turn,
            since,
        };
        self.lineage.is_capturing.store(true, Ordering::SeqCst);
        match worker.capture(blanks) {
            Ok(written) => Ok((hold, written)),
            Err(error) => {
                // A worker that outlives a failed capture has frozen nothing.
                let is_unknown = worker.has_ended();
                self.lineage
                    .is_capturing
                    .store(is_unknown, Ordering::SeqCst);
                hold.release().and(Err(error))
            }
        }
    }

    fn final_disk(&self) -> Result<Heritage> {
        const ACTION: &str = "save the sandbox's disk";
        let worker = &self.channel.worker;
        if !worker.has_ended() {
            return Err(Error::invalid(
                "the sandbox",
                "is still running; use `save`",
            ));
        }
        let _turn = self.channel.turn();
        if self.lineage.is_capturing.load(Ordering::SeqCst) {
            return Err(io::Error::other("it ended while it was being copied")).during(ACTION);
        }
        let heritage = self.heritage();
        if !heritage.base.has_journal().during(ACTION)? {
            let cause = "an earlier release made it without a journal, so it may be corrupt";
            return Err(io::Error::other(cause)).during(ACTION);
        }
        let (top, extents) = worker.final_layer(self.disk_size).during(ACTION)?;
        heritage.only_disk(top, extents)
    }

    /// A guest forgets what it fails to write out, so it isn't asked to without room for that.
    fn check_room(&self) -> Result<()> {
        let worker = &self.channel.worker;
        let folder = &worker.zygote.layer_folder;
        let action = format_args!("save the sandbox by way of {folder:?}");
        // What it inherited may hold unwritten files too. They go to its disk, and into the capture.
        let memory = worker.own_memory()? + self.heritage().memory.live_bytes();
        check_room(folder, 2 * memory).during(action)
    }

    fn origin_from(&self, written: Written) -> Result<Origin> {
        let (worker, heritage) = (&self.channel.worker, self.heritage());
        let captured = written.check(heritage.base.memory_size, self.disk_size);
        let captured = captured.during("use what the worker process captured");
        // After a failure here, what the disk's layers hold is unknown.
        let fail = |error: Error| self.channel.end(StopReason::HostFailure(error.to_string()));
        let (own, theirs) = captured.and_then(|it| heritage.divide(it)).map_err(fail)?;
        *lock(&self.lineage.heritage) = Arc::new(own);
        self.lineage.is_capturing.store(false, Ordering::SeqCst);
        let (zygote, gateway) = (worker.zygote.clone(), self.egress.gateway.clone());
        Ok(Origin::new(zygote, gateway, theirs.with_plan()?))
    }

    pub(super) fn heritage(&self) -> Arc<Heritage> {
        lock(&self.lineage.heritage).clone()
    }
}
