//! Joins two streams, passing half-closes and resets along.

use std::future::pending;
use std::io;
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use spacelet_emulator::Channel;
use spacelet_vmm::proxy::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::{self, Handle};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio::{select, try_join};

const BUFFER_BYTES: usize = 32 << 10;
/// How long a slow reader has for the rest, once the sandbox's side has ended.
const LINGER: Duration = Duration::from_secs(10);

/// A handle to the thread on which streams are relayed. That thread runs until the process exits.
#[derive(Clone)]
pub struct Relays {
    runtime: Handle,
    deliveries: watch::Sender<()>,
}

/// Held while bytes from the sandbox may still be on their way out. A change of its value means that
/// the time is up.
pub type DeliveryGuard = watch::Receiver<()>;

impl Relays {
    pub fn start() -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let relays = Self {
            runtime: runtime.handle().clone(),
            deliveries: watch::Sender::new(()),
        };
        thread::Builder::new().spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(relays)
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    pub fn begin_delivery(&self) -> DeliveryGuard {
        self.deliveries.subscribe()
    }

    /// Blocks until every [`DeliveryGuard`] is dropped. Connections that take too long are reset, so
    /// that none ends as if it were complete.
    pub fn wait_for_deliveries(&self) {
        self.runtime.block_on(async {
            if timeout(LINGER, self.deliveries.closed()).await.is_err() {
                self.deliveries.send_replace(());
                _ = timeout(LINGER, self.deliveries.closed()).await;
            }
        });
    }
}

/// One end of a relay.
pub trait Endpoint: Stream + Sized {
    /// Closes the stream as failed, if its peer can tell that from an ordinary close.
    fn reset(self, _cause: &io::Error) {}

    /// Completes when the peer has closed both directions, if that can be seen without a write.
    fn closed(&self) -> impl Future<Output = ()> + Send + 'static {
        pending()
    }
}

impl Endpoint for Channel {
    fn reset(self, cause: &io::Error) {
        Channel::reset(self, cause);
    }

    fn closed(&self) -> impl Future<Output = ()> + Send + 'static {
        Channel::closed(self)
    }
}

impl Endpoint for UnixStream {}

impl Endpoint for Box<dyn Stream + '_> {}

impl Endpoint for TcpStream {
    fn reset(self, _: &io::Error) {
        _ = set_socket_linger(&self, Some(Duration::ZERO));
    }
}

/// Copies both ways until both directions have ended. `inner` is the end that leads to the sandbox.
pub async fn splice(mut inner: impl Endpoint, mut outer: impl Endpoint, delivery: DeliveryGuard) {
    let inner_closed = inner.closed();
    let outer_closed = outer.closed();
    let linger_starts = inner.closed();
    let both_ways = async {
        let (from_inner, to_inner) = split(&mut inner);
        let (from_outer, to_outer) = split(&mut outer);
        let outward = async {
            // Moved here, so that it is dropped as soon as this direction has ended.
            let mut delivery = delivery;
            select! {
                outcome = copy_one_way(from_inner, to_outer, outer_closed) => outcome,
                Ok(()) = delivery.changed() => Err(io::ErrorKind::TimedOut.into()),
            }
        };
        let (outward, inward) =
            try_join!(outward, copy_one_way(from_outer, to_inner, inner_closed))?;
        outward.and(inward)
    };
    let outcome = select! {
        outcome = both_ways => outcome,
        () = async { linger_starts.await; sleep(LINGER).await } => Err(io::ErrorKind::TimedOut.into()),
    };
    if let Err(cause) = outcome {
        inner.reset(&cause);
        outer.reset(&cause);
    }
}

/// A failed read is returned as the outer `Err`, which ends the whole relay. A failed write is returned
/// as the inner `Err`, since what that peer sent before it closed must still be passed on.
async fn copy_one_way(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
    sink_closed: impl Future<Output = ()>,
) -> io::Result<io::Result<()>> {
    let copying = async {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        while source.read_buf(&mut buffer).await? > 0 {
            // The flush is for TLS, which buffers what its socket has no room for.
            if let Err(error) = sink.write_all(&buffer).await.and(sink.flush().await) {
                return Ok(Err(error));
            }
            buffer.clear();
        }
        _ = sink.shutdown().await;
        Ok(Ok(()))
    };
    select! {
        biased;
        () = sink_closed => Ok(Ok(())),
        outcome = copying => outcome,
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_delivery_that_is_given_up_resets_its_client() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        let (guest, _guest_peer) = UnixStream::pair().unwrap();
        let (outer, _) = listener.accept().await.unwrap();
        let (deliveries, delivery) = watch::channel(());
        deliveries.send_replace(());
        splice(guest, outer, delivery).await;
        assert_eq!(
            client.read_u8().await.unwrap_err().kind(),
            io::ErrorKind::ConnectionReset
        );
    }
}
