//! The upper layer's running machine.

mod builder;
mod channel;
mod download;
mod inbound;
mod landing;
mod pool;
mod program;
mod run;
mod upload;

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use spacelet_guest_init::{Reply, Request, VERSION};
use spacelet_proxy::Policy;

pub use self::builder::SandboxBuilder;
use self::channel::{Channel, PATIENCE};
pub use self::download::DownloadLimits;
pub(crate) use self::pool::Pool;
pub use self::program::{Language, Outcome, Output, Program, Status};
use crate::error::{During, Result};
use crate::network::Egress;
use crate::supervisor::Worker;
use crate::{StopReason, Template};

/// Booting and warming up take seconds natively, and minutes on a busy emulated host.
const BOOT_PATIENCE: Duration = Duration::from_secs(600);
const MOST_SKIPPED_NAMES: usize = 100;

/// A microVM of its own, in a jailed process, whose only way out is a proxy that denies by default.
///
/// Programs and file transfers take turns; the other methods can be called from another thread
/// at any time. Dropping it discards the machine and its disk.
/// Once the guest has ended, operations fail with [`Error::Stopped`](crate::Error::Stopped).
#[derive(Debug)]
pub struct Sandbox {
    id: String,
    channel: Channel,
    egress: Egress,
    requested_at: Instant,
    disk_size: u64,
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

/// What an upload or a download copied.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// The number of files.
    pub files: u64,
    /// Their total size.
    pub bytes: u64,
    /// The first hundred entries that were left out, such as links.
    pub skipped: Vec<PathBuf>,
}

impl Transfer {
    fn skip(&mut self, path: &Path) {
        let in_skipped_folder = self
            .skipped
            .last()
            .is_some_and(|last| path.starts_with(last));
        if !in_skipped_folder && self.skipped.len() < MOST_SKIPPED_NAMES {
            self.skipped.push(path.to_owned());
        }
    }
}

impl Sandbox {
    /// Starts one from a template whose zygote boots, and waits for guest-init.
    pub(crate) fn boot(template: &Template) -> Result<Self> {
        let sandbox = template.sandbox().boot()?;
        let greeting = sandbox
            .channel
            .turn()
            .receive_by(Instant::now() + BOOT_PATIENCE)?;
        if greeting != (Reply::Booted { version: VERSION }) {
            return Err(sandbox.channel.violation("did not introduce itself"));
        }
        Ok(sandbox)
    }

    /// Readies a booted guest for programs, with cold interpreters.
    pub(crate) fn resume(&self) -> Result<()> {
        self.channel.turn().call(&resume_request()?, PATIENCE)
    }

    /// Has a booted guest trust the proxy's certificate authority, and start its interpreters.
    pub(crate) fn warm(&self, certificate_pem: &str) -> Result<()> {
        self.channel
            .turn()
            .call(&Request::Trust(program::bytes(certificate_pem)), PATIENCE)?;
        self.channel.turn().call(&Request::Warm, BOOT_PATIENCE)
    }

    pub(crate) fn requested_at(&self) -> Instant {
        self.requested_at
    }

    pub(crate) fn worker(&self) -> &Worker {
        &self.channel.worker
    }

    /// Runs `program` to its end, and collects its output. All that it started ends with it.
    ///
    /// A sandbox's first program finds Python or Node running already; later ones start it anew.
    pub fn run(&self, program: &Program) -> Result<Output> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let outcome = self.stream(program, None, &mut stdout, &mut stderr)?;
        Ok(Output {
            outcome,
            stdout,
            stderr,
        })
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
        run::run(
            &self.channel,
            &self.egress.proxy,
            program,
            stdin,
            [stdout, stderr],
        )
    }

    /// Sends a signal to the running program's process group, if a program is running.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.channel.send(&Request::Signal(signal))
    }

    /// The random name that this sandbox has in audit events.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Replaces the network policy, and resets open connections that the new one doesn't allow.
    pub fn set_policy(&self, policy: impl Into<Arc<Policy>>) {
        self.egress.proxy.set_policy(policy);
    }

    /// Opens a stream to a TCP port on which a program listens, at `localhost` or any address.
    /// If none does, the error is [`Error::Guest`](crate::Error::Guest) with `ConnectionRefused`.
    ///
    /// A half-close passes both ways. A reset, or the sandbox's end, reads as a plain end.
    pub fn connect(&self, port: u16) -> Result<UnixStream> {
        inbound::connect(self.worker(), port)
    }

    /// Ends the guest, whatever it is doing.
    pub fn kill(&self) {
        self.channel.end(StopReason::Killed);
    }

    /// Writes a file in the sandbox, whole or not at all, and makes its parent folders.
    /// A relative path starts at `/home/user`.
    pub fn write_file(&self, guest_path: impl AsRef<Path>, contents: impl Read) -> Result<()> {
        let (path, now) = (guest_path.as_ref(), since_1970().as_secs() as i64);
        let action = format!("read the contents for {path:?}");
        upload::write_file(
            &mut self.channel.turn(),
            path,
            0o644,
            now,
            contents,
            &action,
        )
    }

    /// Copies a file, or a folder with all that it holds, to `guest_path`.
    ///
    /// In a folder, a link to a file in the same folder is copied as that file. Other links,
    /// pipes, sockets and devices are skipped.
    pub fn upload(
        &self,
        host_path: impl AsRef<Path>,
        guest_path: impl AsRef<Path>,
    ) -> Result<Transfer> {
        upload::Plan::new(host_path.as_ref(), guest_path.as_ref(), self.disk_size)?
            .send(&mut self.channel.turn())
    }

    /// Notes what `/home/user` holds now, for [`download_changes`](Self::download_changes).
    pub fn mark_files(&self) -> Result<()> {
        self.channel.turn().call(&Request::MarkFiles, PATIENCE)
    }

    /// Copies what was made or changed in `/home/user` since [`mark_files`](Self::mark_files)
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
    ) -> Result<Transfer> {
        download::download(self.channel.turn(), host_folder.as_ref(), limits)
    }

    /// How long the start took. It waits until the guest is running.
    pub fn timings(&self) -> Result<Timings> {
        Ok(Timings {
            restore: self.channel.worker.time_to_first_exit(self.requested_at)?,
            first_reply: self
                .channel
                .resumed_at
                .get()
                .map(|at| at.saturating_duration_since(self.requested_at)),
        })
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

fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .during("get random bytes")?;
    Ok(bytes)
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
