//! Serves HTTP connections, from the server's startup to its graceful shutdown.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::metrics::gauge::Gauge;
use spacelet_vmm::proxy::Stream;
use tokio::select;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tower_service::Service;

use crate::http::guarded_stream::GuardedStream;
use crate::router::router;
use crate::{Code, Listener, Result, Server};

/// Also how long a connection is kept between requests.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a shutdown waits for unfinished requests, once the sandboxes are paused.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Where a server's connections come from.
pub enum Clients {
    /// The server accepts them itself.
    Listener(Listener),
    /// The caller accepts them, and has done any TLS handshake.
    Supplied(mpsc::UnboundedReceiver<Box<dyn Stream>>),
}

#[derive(Clone)]
struct ConnectionHandler {
    router: Router,
    open_count: Gauge,
    /// Each connection holds a receiver, and shuts down when the value becomes true.
    closing: watch::Sender<bool>,
}

/// Answers `clients` until `stop` completes, and then pauses every running sandbox.
///
/// It also stops, with an error, if a template that it needs at the start can't be opened.
pub async fn serve(
    server: &Arc<Server>,
    clients: Clients,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let is_ready = Arc::new(AtomicBool::new(false));
    let connections = ConnectionHandler {
        router: router(server, is_ready.clone()),
        open_count: server.metrics.connections.clone(),
        closing: watch::Sender::new(false),
    };
    let closing = connections.closing.clone();
    match clients {
        Clients::Listener(listener) => {
            tokio::spawn(listener.accept(move |client| connections.clone().serve(client)))
        }
        Clients::Supplied(mut clients) => tokio::spawn(async move {
            while let Some(client) = clients.recv().await {
                tokio::spawn(connections.clone().serve(client));
            }
        }),
    };
    let warm_up = async {
        server.templates.catalog.open_at_start().await?;
        server.sandboxes.resume_after_restart().await;
        is_ready.store(true, SeqCst);
        tracing::info!("ready");
        pending().await
    };
    let outcome: Result<()> = select! {
        failed = warm_up => failed,
        () = stop => Ok(()),
    };
    tracing::info!("stopping");
    server.builds.cancel_all();
    let failures = server.sandboxes.shut_down().await;
    server.close_events().await;
    closing.send_replace(true);
    _ = timeout(SHUTDOWN_GRACE_PERIOD, closing.closed()).await;
    server.keys.store_usage().await;
    if failures > 0 {
        return Err(
            Code::Internal.because(format!("{failures} of the sandboxes could not be paused"))
        );
    }
    outcome
}

impl ConnectionHandler {
    async fn serve(self, client: Box<dyn Stream>) {
        let mut closing = self.closing.subscribe();
        self.open_count.inc();
        let count_guard = scopeguard::guard(self.open_count, |count| _ = count.dec());
        let client = GuardedStream::new(client, count_guard);
        let service = service_fn(|request| self.router.clone().call(request));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_READ_TIMEOUT)
            .serve_connection(TokioIo::new(client), service);
        let mut connection = std::pin::pin!(connection.with_upgrades());
        select! {
            _ = &mut connection => {}
            () = async { _ = closing.wait_for(|closing| *closing).await } => {
                connection.as_mut().graceful_shutdown();
                _ = connection.await;
            }
        }
    }
}
