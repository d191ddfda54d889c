//! Hands a sandbox's outbound connections to its proxy, which runs in the supervisor.

pub(crate) mod authority;
pub(crate) mod pieces;
mod watch;

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{io, thread};

use rustix::process::{Resource, getrlimit};
use spacelet_error::{During, Result, lock};
use spacelet_proxy::{CertificateAuthority, Outcome, Proxy};
use spacelet_worker::link;
use spacelet_worker::link::Link;
use spacelet_worker::messages::Connection;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use self::pieces::Pieces;

const MOST_THREADS: usize = 8;
/// Each async `Sandbox::run` takes one, and name lookups must not queue behind those.
const MOST_WAITING_THREADS: usize = 1 << 16;
/// As many as the vsock allows. The policy's own limit is lower unless it was raised.
const MOST_STREAMS: usize = 1024;
/// What a sandbox may have even while descriptors are short.
const ASSURED_STREAMS: usize = 16;
/// For the guest to name its destination, and later to close its half.
const GUEST_PATIENCE: Duration = Duration::from_secs(30);
const AUDIT_PATIENCE: Duration = Duration::from_secs(5);

/// What the proxies of a template's sandboxes share.
#[derive(Debug)]
pub(crate) struct Gateway {
    /// The one that the template's guests trust.
    pub(crate) authority: Option<CertificateAuthority>,
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Gateway {
    pub(crate) fn start(authority: Option<CertificateAuthority>) -> Result<Arc<Self>> {
        let threads = thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MOST_THREADS);
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .max_blocking_threads(MOST_WAITING_THREADS)
            .thread_name("spacelet-proxy")
            .enable_all()
            .build()
            .during("start the proxy's threads")?;
        Ok(Arc::new(Self {
            authority,
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        }))
    }

    /// The threads that also wait on behalf of async callers.
    pub(crate) fn runtime(&self) -> &Handle {
        &self.handle
    }

    /// Serves the connections that a worker passes over `link`, until the result is dropped.
    pub(crate) fn attach(self: &Arc<Self>, link: Link, proxy: Proxy) -> Egress {
        let (running, all_ended) = mpsc::channel();
        Egress {
            task: self
                .handle
                .spawn(accept(link, proxy.clone(), running))
                .abort_handle(),
            proxy,
            all_ended: Mutex::new(all_ended),
            gateway: self.clone(),
        }
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        // A plain drop would wait for name lookups, and would panic in an embedder's async code.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// One sandbox's way out. Dropping it closes its connections, and waits for their audit events.
#[derive(Debug)]
pub(crate) struct Egress {
    pub(crate) proxy: Proxy,
    task: AbortHandle,
    /// Disconnects when every task has dropped its sender.
    all_ended: Mutex<mpsc::Receiver<()>>,
    pub(crate) gateway: Arc<Gateway>,
}

impl Drop for Egress {
    fn drop(&mut self) {
        self.task.abort();
        let _ = lock(&self.all_ended).recv_timeout(AUDIT_PATIENCE);
    }
}

/// Ends when the worker does, or misuses the link, and takes the connections with it.
async fn accept(link: Link, proxy: Proxy, running: mpsc::Sender<()>) -> io::Result<()> {
    let link = watch::watch(link.0)?;
    let mut connections = JoinSet::new();
    while let Some((Connection::Outbound, mut files)) =
        link.async_io(Interest::READABLE, link::receive).await?
    {
        while connections.try_join_next().is_some() {}
        if let Some(socket) = files.pop().filter(|it| has_room(it, connections.len())) {
            connections.spawn(carry(socket, proxy.clone(), running.clone()));
        }
    }
    Ok(())
}

/// Descriptors are numbered from the lowest that is free, so a high one shows that they are running
/// out. Each stream may take a second, and the rest are for other sandboxes.
fn has_room(socket: &OwnedFd, open: usize) -> bool {
    let is_low = |limit: u64| u64::from(socket.as_raw_fd().unsigned_abs()) < limit / 3;
    open < ASSURED_STREAMS
        || open < MOST_STREAMS && getrlimit(Resource::Nofile).current.is_none_or(is_low)
}

async fn carry(socket: OwnedFd, proxy: Proxy, _running: mpsc::Sender<()>) -> io::Result<()> {
    let mut guest = Pieces::new(socket)?;
    let (host, port) = timeout(GUEST_PATIENCE, guest.destination()).await??;
    if proxy.serve(&host, port, &mut guest).await == Outcome::Closed {
        // Closing while the guest still sends could cost it the end of the answer.
        let see_off = async {
            guest.shutdown().await?;
            tokio::io::copy(&mut guest, &mut tokio::io::sink()).await
        };
        timeout(GUEST_PATIENCE, see_off).await??;
    }
    Ok(())
}
