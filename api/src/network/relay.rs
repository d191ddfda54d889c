//! Joins two streams, passing half-closes and resets along.

use std::future::pending;
use std::io;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use spacelet_vmm::proxy::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::{self, Handle, Runtime};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio::{select, try_join};

const BUFFER: usize = 32 << 10;
/// How long a slow reader has for the rest, once the sandbox's side has ended.
const LINGER: Duration = Duration::from_secs(10);

/// The thread on which streams are relayed. Dropping it cuts them all off.
pub struct Relays {
    runtime: Option<Runtime>,
    spawner: Spawner,
}

#[derive(Clone)]
pub struct Spawner {
    handle: Handle,
    deliveries: watch::Sender<()>,
}

/// Held while bytes from the sandbox may still be on their way. A change says to give up.
pub type Delivery = watch::Receiver<()>;

impl Relays {
    pub fn new() -> io::Result<Self> {
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?;
        let spawner = Spawner {
            handle: runtime.handle().clone(),
            deliveries: watch::Sender::new(()),
        };
        Ok(Self {
            runtime: Some(runtime),
            spawner,
        })
    }

    pub fn spawner(&self) -> Spawner {
        self.spawner.clone()
    }

    /// Resets those that take too long, so that none ends as if it were complete.
    pub fn wait_for_deliveries(&self) {
        let Spawner { handle, deliveries } = &self.spawner;
        let all_done =
            || handle.block_on(async { timeout(LINGER, deliveries.closed()).await.is_ok() });
        if !all_done() {
            deliveries.send_replace(());
            all_done();
        }
    }
}

impl Drop for Relays {
    /// Without waiting for a lookup, which can't be cancelled.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Spawner {
    pub fn spawn<T>(&self, task: impl FnOnce(Delivery) -> T)
    where
        T: Future<Output = ()> + Send + 'static,
    {
        self.handle.spawn(task(self.delivery()));
    }

    pub fn delivery(&self) -> Delivery {
        self.deliveries.subscribe()
    }
}

/// One end of a relay.
pub trait End: Stream + Sized {
    /// Closes it as a failure, if it can tell that from a plain close.
    fn reset(self, _cause: &io::Error) {}

    /// Ends when the peer has closed both directions, if that shows without a write.
    fn abandoned(&self) -> impl Future<Output = ()> + Send + 'static {
        pending()
    }
}

impl End for UnixStream {}

impl End for Box<dyn Stream + '_> {}

impl End for TcpStream {
    fn reset(self, _: &io::Error) {
        _ = set_socket_linger(&self, Some(Duration::ZERO));
    }
}

/// `inner` is the end that leads to the sandbox.
pub async fn splice(mut inner: impl End, mut outer: impl End, delivery: Delivery) {
    let (inner_left, outer_left) = (inner.abandoned(), outer.abandoned());
    let linger_starts = inner.abandoned();
    let both_ways = async {
        let (from_inner, to_inner) = split(&mut inner);
        let (from_outer, to_outer) = split(&mut outer);
        let outward = async {
            let mut delivery = delivery;
            select! {
                outcome = carry(from_inner, to_outer, outer_left) => outcome,
                Ok(()) = delivery.changed() => Err(io::ErrorKind::TimedOut.into()),
            }
        };
        let (outward, inward) = try_join!(outward, carry(from_outer, to_inner, inner_left))?;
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

/// A failed read is the outer error, and ends the relay. A failed write is the inner one, since
/// what that peer sent before it left must still be passed on.
async fn carry(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
    sink_left: impl Future<Output = ()>,
) -> io::Result<io::Result<()>> {
    let copying = async {
        let mut buffer = Vec::with_capacity(BUFFER);
        while source.read_buf(&mut buffer).await? > 0 {
            // TLS holds back what its socket has no room for.
            let written = async { sink.write_all(&buffer).await.and(sink.flush().await) };
            if let Err(error) = written.await {
                return Ok(Err(error));
            }
            buffer.clear();
        }
        _ = sink.shutdown().await;
        Ok(Ok(()))
    };
    select! {
        biased;
        () = sink_left => Ok(Ok(())),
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
        let ((guest, _open), (outer, _)) = (
            UnixStream::pair().unwrap(),
            listener.accept().await.unwrap(),
        );
        let (deliveries, delivery) = watch::channel(());
        deliveries.send_replace(());
        splice(guest, outer, delivery).await;
        assert_eq!(
            client.read_u8().await.unwrap_err().kind(),
            io::ErrorKind::ConnectionReset
        );
    }
}
