//! A stream to guest-init that carries framed messages.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::{SendFlags, send};
use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_error::{During, Result, lock};
use spacelet_protocol::{FrameReader, encode};
use spacelet_worker::ipc::wait_for;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::OnceCell;
use tokio::time::timeout_at;

use super::mode::Wait;
use crate::network::async_fd;
use crate::runtime::SharedRuntime;

/// The timeout of a wait that has no deadline.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// Any number of threads may send at once. Dropping a future loses no bytes, and leaves the rest of
/// a half-sent frame for the next [`flush`](Self::flush).
#[derive(Debug)]
pub(super) struct Connection {
    pub(super) socket: Arc<UnixStream>,
    /// Made by the first async wait, so that a blocking caller never wakes the runtime's threads.
    registration: OnceCell<AsyncFd<Arc<UnixStream>>>,
    incoming: Mutex<FrameReader>,
    outgoing: Mutex<Vec<u8>>,
    pub(super) runtime: Arc<SharedRuntime>,
}

impl Connection {
    pub(super) fn new(socket: UnixStream) -> Result<Arc<Self>> {
        socket.set_nonblocking(true).during("reach the sandbox")?;
        Ok(Arc::new(Self {
            socket: Arc::new(socket),
            registration: OnceCell::new(),
            incoming: Mutex::default(),
            outgoing: Mutex::default(),
            runtime: SharedRuntime::get()?,
        }))
    }

    /// Adds a request to the send queue. It fails if the request is over the limit of a frame.
    pub(super) fn queue(&self, request: &impl Serialize) -> Result<()> {
        append_frame(request, &mut lock(&self.outgoing))
    }

    /// Sends the queue. After a failure the connection is of no more use.
    pub(super) async fn flush(&self, wait: Wait, deadline: Option<Instant>) -> io::Result<()> {
        let try_flush = || {
            let mut outgoing = lock(&self.outgoing);
            while !outgoing.is_empty() {
                let count = send(&self.socket, &outgoing, SendFlags::NOSIGNAL)?;
                outgoing.drain(..count);
            }
            Ok(())
        };
        let flushed = self.retry(Interest::WRITABLE, wait, deadline, try_flush);
        flushed.await.inspect_err(|_| lock(&self.outgoing).clear())
    }

    /// The next message. A malformed message is `InvalidData`.
    pub(super) async fn receive<T: DeserializeOwned>(
        &self,
        wait: Wait,
        deadline: Option<Instant>,
    ) -> io::Result<T> {
        let try_receive = || lock(&self.incoming).read(&*self.socket);
        self.retry(Interest::READABLE, wait, deadline, try_receive)
            .await
    }

    pub(super) fn bytes_received(&self) -> usize {
        lock(&self.incoming).bytes_read()
    }

    /// Repeats `attempt` until it no longer would block, or fails with `TimedOut`.
    async fn retry<T>(
        &self,
        interest: Interest,
        wait: Wait,
        deadline: Option<Instant>,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let deadline = deadline.unwrap_or_else(|| Instant::now() + FOREVER);
        loop {
            // A guest that never lets the socket block must not starve the caller's other tasks.
            tokio::task::coop::consume_budget().await;
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            match wait {
                _ if deadline <= Instant::now() => return Err(ErrorKind::TimedOut.into()),
                Wait::Block if interest.is_readable() => {
                    wait_for(&self.socket, PollFlags::IN, deadline)?
                }
                Wait::Block => wait_for(&self.socket, PollFlags::OUT, deadline)?,
                Wait::Yield => self.yield_until_ready(interest, deadline).await?,
            }
        }
    }

    async fn yield_until_ready(&self, interest: Interest, deadline: Instant) -> io::Result<()> {
        let register = || async {
            self.runtime
                .enter(|| async_fd::register(self.socket.clone()))
        };
        let registration = self.registration.get_or_try_init(register).await?;
        let ready = self
            .runtime
            .enter(|| timeout_at(deadline.into(), registration.ready(interest)));
        ready.await??.clear_ready();
        Ok(())
    }
}

pub(super) fn append_frame(request: &impl Serialize, frames: &mut Vec<u8>) -> Result<()> {
    encode(request, frames).during("send a request to the sandbox")
}
