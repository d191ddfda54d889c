//! Hands a sandbox's outbound connections to its proxy, which runs in the supervisor.

pub(crate) mod async_fd;
pub(crate) mod authority;
pub(crate) mod chunked;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use spacelet_error::{Result, lock};
use spacelet_proxy::{CertificateAuthority, Outcome, Proxy};
use spacelet_worker::ipc::{self, MessageSocket};
use spacelet_worker::messages::OutboundConnection;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tracing::Instrument;

use self::chunked::ChunkedStream;
use crate::runtime::SharedRuntime;

/// As many as the vsock allows. The policy's own limit is lower unless it was raised.
const MAX_STREAMS: usize = 1024;
/// How many streams a sandbox may have even while the process is short of descriptors.
const GUARANTEED_STREAMS: usize = 16;
/// For the guest to name its destination, and later to close its half of the connection.
const GUEST_TIMEOUT: Duration = Duration::from_secs(30);
const AUDIT_TIMEOUT: Duration = Duration::from_secs(5);

/// What the proxies of a template's sandboxes share.
#[derive(Debug)]
pub(crate) struct Gateway {
    /// The certificate authority that the template's guests trust.
    pub(crate) authority: Option<CertificateAuthority>,
    runtime: Arc<SharedRuntime>,
}

impl Gateway {
    pub(crate) fn new(authority: Option<CertificateAuthority>) -> Result<Arc<Self>> {
        let runtime = SharedRuntime::get()?;
        Ok(Arc::new(Self { authority, runtime }))
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime.handle
    }

    /// Serves the connections that a worker passes over `outbound`, in the current span, until the
    /// result is dropped.
    pub(crate) fn attach(self: &Arc<Self>, outbound: MessageSocket, proxy: Proxy) -> Egress {
        let (task_guard, tasks_ended) = mpsc::channel();
        let (close_requests, receiver) = unbounded_channel();
        let task = accept(outbound, proxy.clone(), receiver, task_guard).in_current_span();
        Egress {
            task: self.runtime().spawn(task).abort_handle(),
            proxy,
            close_requests,
            tasks_ended: Mutex::new(tasks_ended),
            gateway: self.clone(),
        }
    }
}

/// One sandbox's outbound network. Dropping it closes its connections, and waits for their audit
/// events.
#[derive(Debug)]
pub(crate) struct Egress {
    pub(crate) proxy: Proxy,
    task: AbortHandle,
    close_requests: UnboundedSender<CloseRequest>,
    /// Disconnects when every task has dropped its [`TaskGuard`].
    tasks_ended: Mutex<mpsc::Receiver<()>>,
    pub(crate) gateway: Arc<Gateway>,
}

type TaskGuard = mpsc::Sender<()>;
/// It is dropped once the connections are closed.
type CloseRequest = oneshot::Sender<()>;

impl Egress {
    /// Closes the connections of a paused guest, those that wait to be accepted too.
    pub(crate) async fn close_connections(&self) {
        let (request, closed) = oneshot::channel();
        // This fails only if the task has ended, and its connections with it.
        let _ = self.close_requests.send(request);
        let _ = closed.await;
    }
}

impl Drop for Egress {
    fn drop(&mut self) {
        self.task.abort();
        let _ = lock(&self.tasks_ended).recv_timeout(AUDIT_TIMEOUT);
    }
}

/// Ends when the worker ends or sends a malformed message. That closes all its connections.
async fn accept(
    outbound: MessageSocket,
    proxy: Proxy,
    mut close_requests: UnboundedReceiver<CloseRequest>,
    guard: TaskGuard,
) -> io::Result<()> {
    let outbound = async_fd::register(outbound.0)?;
    let mut connections = JoinSet::new();
    loop {
        let message = tokio::select! {
            message = outbound.async_io(Interest::READABLE, ipc::receive) => message?,
            Some(_request) = close_requests.recv() => {
                // The worker's queue is bounded, unless the worker has been taken over.
                for _ in 0..MAX_STREAMS {
                    if ipc::receive::<OutboundConnection>(outbound.get_ref()).is_err() {
                        break;
                    }
                }
                connections.shutdown().await;
                continue;
            }
        };
        let Some(OutboundConnection { stream }) = message else {
            return Ok(());
        };
        while connections.try_join_next().is_some() {}
        if let Some(socket) = stream.0
            && has_room(&socket, connections.len())
        {
            connections.spawn(serve(socket, proxy.clone(), guard.clone()).in_current_span());
        }
    }
}

/// A new descriptor gets the lowest free number, so a high number shows that descriptors are
/// running out. Streams may take a third of them. Another third is for their connections to
/// servers, and the rest is for other sandboxes.
fn has_room(socket: &File, open_streams: usize) -> bool {
    let is_low = |limit: u64| u64::from(socket.as_raw_fd().unsigned_abs()) < limit / 3;
    open_streams < GUARANTEED_STREAMS
        || (open_streams < MAX_STREAMS && getrlimit(Resource::Nofile).current.is_none_or(is_low))
}

async fn serve(socket: File, proxy: Proxy, _guard: TaskGuard) -> io::Result<()> {
    let mut guest = ChunkedStream::new(socket.into())?;
    let (host, port) = timeout(GUEST_TIMEOUT, guest.destination()).await??;
    if proxy.serve(&host, port, &mut guest).await == Outcome::Closed {
        // Closing while the guest still sends could cost it the end of the response.
        let linger = async {
            guest.shutdown().await?;
            tokio::io::copy(&mut guest, &mut tokio::io::sink()).await
        };
        timeout(GUEST_TIMEOUT, linger).await??;
    }
    Ok(())
}
