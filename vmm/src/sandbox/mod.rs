//! The upper layer's running machine.

mod builder;
pub(crate) mod channel;
mod copying;
pub(crate) mod download;
mod guest;
mod inbound;
mod landing;
mod layer;
mod lineage;
mod mode;
mod owner;
mod pool;
mod program;
mod run;
pub(crate) mod service;
mod transfer;
mod upload;
mod usage;
pub(crate) mod working_sets;

use std::io::{Read, Write};
use std::marker::PhantomData;
use std::mem;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spacelet_error::{During, Result, StopReason};
use spacelet_protocol::Request;
use spacelet_proxy::{Denial, Policy};
use spacelet_worker::messages::PHASES;
use spacelet_worker::supervisor::Worker;

pub use self::builder::SandboxBuilder;
use self::channel::PATIENCE;
pub use self::download::DownloadLimits;
pub use self::mode::{Async, Blocking, Mode};
pub use self::owner::KillHandle;
use self::owner::{Inner, Owner};
pub(crate) use self::pool::Pool;
pub use self::program::{Language, Outcome, Output, Program, Status};
pub use self::transfer::Transfer;
pub use self::usage::Usage;
use crate::util::{random_bytes, since_1970};

/// Booting and warming up take seconds natively, and minutes on a busy emulated host.
const BOOT_PATIENCE: Duration = Duration::from_secs(600);

/// A microVM of its own, in a jailed process, whose only way out is a proxy that denies by default.
///
/// Every method can be called from any thread at any time, though programs and whole-folder
/// transfers take turns. Methods block, or after [`into_async`](Self::into_async) return futures.
///
/// Dropping it discards the machine and its disk, whatever handles are left. Once the guest has
/// ended, operations fail with [`Error::Stopped`](crate::Error::Stopped).
#[derive(Debug)]
pub struct Sandbox<M: Mode = Blocking> {
    inner: Owner,
    mode: PhantomData<M>,
}

/// How long a sandbox took to start, counted from the request for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timings {
    /// Until the guest, running in its jailed process, caused its first exit.
    pub restore: Duration,
    /// Until guest-init's word that randomness and the clock were renewed had been read, which is
    /// during the first operation. `None` before that.
    pub first_reply: Option<Duration>,
}

impl Sandbox {
    /// Readies a booted guest for programs, with cold interpreters.
    pub(crate) fn resume(&self) -> Result<()> {
        let channel = &self.inner.channel;
        channel.turn().call(&resume_request()?, PATIENCE)?;
        channel.resumed_at.get_or_init(Instant::now);
        channel.worker.meet()
    }

    /// Has a booted guest trust the proxy's certificate authority, and start its interpreters.
    pub(crate) fn warm(&self, certificate_pem: &str) -> Result<()> {
        self.inner
            .channel
            .turn()
            .call(&Request::Trust(program::bytes(certificate_pem)), PATIENCE)?;
        self.inner
            .channel
            .turn()
            .call(&Request::Warm, BOOT_PATIENCE)
    }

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
        self.inner.stream(program, stdin, [stdout, stderr])
    }

    /// Writes a file in the sandbox, whole or not at all, and makes its parent folders.
    /// A relative path starts at the working folder.
    pub fn write_file(&self, guest_path: impl AsRef<Path>, contents: impl Read) -> Result<()> {
        let (path, now) = (guest_path.as_ref(), since_1970().as_secs() as i64);
        let action = format!("read the contents for {path:?}");
        let mut turn = self.inner.channel.turn();
        // Other calls wait for this answer, and `contents` may be slow.
        turn.await_resume()?;
        upload::write_file(&mut turn, path, 0o644, now, contents, &action)
    }

    /// Drops the sandbox, and waits until the host has torn it down. A plain drop doesn't wait.
    pub fn discard(self) {
        self.worker().kill_and_wait();
    }

    /// The same sandbox, with methods that return futures.
    pub fn into_async(self) -> Sandbox<Async> {
        self.into_mode()
    }

    fn into_mode<M: Mode>(self) -> Sandbox<M> {
        Sandbox {
            inner: self.inner,
            mode: PhantomData,
        }
    }
}

impl<M: Mode> Sandbox<M> {
    fn new(inner: Inner) -> Self {
        Self {
            inner: Owner::new(inner),
            mode: PhantomData,
        }
    }

    /// Does blocking `work` on this thread, or for an async caller on another.
    fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Inner) -> Result<T> + Send + 'static,
    ) -> M::Result<'static, T> {
        self.offload_with(&(), |inner, ()| work(inner))
    }

    /// As [`offload`](Self::offload). Only an async caller pays for a copy of `argument`.
    fn offload_with<A: Clone + Send + 'static, T: Send + 'static>(
        &self,
        argument: &A,
        work: impl FnOnce(&Inner, &A) -> Result<T> + Send + 'static,
    ) -> M::Result<'static, T> {
        // Weak, since a future that is never polled must not keep the sandbox.
        let inner = Arc::downgrade(&self.inner);
        M::offload(self.inner.egress.gateway.runtime(), argument, move |it| {
            work(&*inner.upgrade().ok_or_else(mode::dropped)?, it)
        })
    }

    pub(crate) fn worker(&self) -> &Worker {
        &self.inner.channel.worker
    }

    /// Runs `program` to its end, and collects its output. All that it started ends with it.
    ///
    /// A sandbox's first program finds Python or Node running already; later ones start it anew.
    /// Dropping the future of an async call doesn't stop the program.
    pub fn run(&self, program: &Program) -> M::Result<'static, Output> {
        self.offload_with(program, |inner, program| {
            let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
            let outcome = inner.stream(program, None, [&mut stdout, &mut stderr])?;
            Ok(Output {
                outcome,
                stdout,
                stderr,
            })
        })
    }

    /// Sends a signal to the running program's process group, if a program is running.
    pub fn signal(&self, signal: i32) -> M::Result<'static, ()> {
        self.offload(move |inner| inner.channel.send(&Request::Signal(signal)))
    }

    /// The random name that this sandbox has in audit events.
    pub fn id(&self) -> &str {
        &self.inner.id
    }

    /// Replaces the network policy, and resets open connections that the new one doesn't allow.
    pub fn set_policy(&self, policy: impl Into<Arc<Policy>>) {
        self.inner.egress.proxy.set_policy(policy);
    }

    /// Takes the first 100 distinct connections and requests that were denied, as in
    /// [`Outcome::denied`], since the last call of this or the end of the last program.
    pub fn take_denials(&self) -> Vec<Denial> {
        self.inner.egress.proxy.take_denials()
    }

    /// Opens a stream to a TCP port on which a program listens, at `localhost` or any address.
    /// If none does, the error is [`Error::Guest`](crate::Error::Guest) with `ConnectionRefused`.
    ///
    /// A half-close passes both ways. A reset, or the sandbox's end, reads as a plain end.
    pub fn connect(&self, port: u16) -> M::Result<'static, UnixStream> {
        self.offload(move |inner| inbound::connect(&inner.channel.worker, port))
    }

    /// Opens a stream to a vsock port of the guest. If nothing listens there, it ends at once.
    pub fn connect_vsock(&self, port: u32) -> M::Result<'static, UnixStream> {
        self.offload(move |inner| {
            let (ours, theirs) = UnixStream::pair().during("create a socket pair")?;
            let worker = &inner.channel.worker;
            worker.connect(port, theirs).during("reach the sandbox")?;
            Ok(ours)
        })
    }

    /// Ends the guest, whatever it is doing.
    pub fn kill(&self) {
        self.inner.channel.end(StopReason::Killed);
    }

    /// Whether the guest has ended, for any reason. It never waits.
    pub fn has_ended(&self) -> bool {
        self.inner.channel.worker.has_ended()
    }

    /// A handle with which another thread can [`kill`](Self::kill) this sandbox.
    pub fn kill_handle(&self) -> KillHandle {
        KillHandle(Arc::downgrade(&self.inner))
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
        let (host, guest) = (
            host_path.as_ref().to_owned(),
            guest_path.as_ref().to_owned(),
        );
        self.offload(move |inner| {
            upload::Plan::new(&host, &guest, inner.disk_size)?.send(&mut inner.channel.turn())
        })
    }

    /// Notes what the working folder holds now, for [`download_changes`](Self::download_changes).
    pub fn mark_files(&self) -> M::Result<'static, ()> {
        self.offload(|inner| inner.channel.turn().call(&Request::MarkFiles, PATIENCE))
    }

    /// Copies what was made or changed there since [`mark_files`](Self::mark_files)
    /// into `host_folder`, which is made if need be. Tools' own folders are left out: `.cache`,
    /// `.local`, `.npm` and `__pycache__`.
    ///
    /// Only plain files and folders land, never executable and never outside that folder. Links,
    /// special files and `.git` folders are skipped. Past `limits`, or if the host can't write a
    /// file, the sandbox is ended; the files before that one stay, each whole.
    pub fn download_changes(
        &self,
        host_folder: impl AsRef<Path>,
        limits: DownloadLimits,
    ) -> M::Result<'static, Transfer> {
        let folder = host_folder.as_ref().to_owned();
        self.offload(move |inner| download::download(inner.channel.turn(), &folder, limits))
    }

    /// How long the start took. It waits until the guest is running.
    pub fn timings(&self) -> M::Result<'static, Timings> {
        self.offload(|inner| {
            let (channel, start) = (&inner.channel, inner.requested_at);
            Ok(Timings {
                restore: channel.worker.time_to_first_exit(start)?,
                first_reply: channel
                    .resumed_at
                    .get()
                    .map(|at| at.saturating_duration_since(start)),
            })
        })
    }

    /// The name and length of each phase of the start, in order, up to the mapping of the pages
    /// that the guest is expected to touch. It waits for that. The names may change in any release.
    pub fn phases(&self) -> M::Result<'static, Vec<(&'static str, Duration)>> {
        self.offload(|inner| {
            let ends = inner.channel.worker.phase_ends(inner.requested_at)?;
            let mut start = Duration::ZERO;
            let lengths = ends.map(|end| end.saturating_sub(mem::replace(&mut start, end)));
            Ok(PHASES.into_iter().zip(lengths).collect())
        })
    }
}

impl Inner {
    fn stream(
        &self,
        program: &Program,
        stdin: Option<BorrowedFd<'_>>,
        sinks: [&mut dyn Write; 2],
    ) -> Result<Outcome> {
        run::run(&self.channel, &self.egress.proxy, program, stdin, sinks)
    }
}

fn resume_request() -> Result<Request> {
    let entropy = random_bytes()?;
    let unix_nanos = since_1970().as_nanos() as u64;
    Ok(Request::Resume {
        entropy,
        unix_nanos,
    })
}
