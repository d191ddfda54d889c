//! Answers clients from the start to the stop.

use std::future::pending;
use std::sync::Arc;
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

use super::Server;
use super::held::Held;
use super::listener::Listener;
use super::problem::{Code, Result};
use super::router::router;

/// Also how long a connection is kept between requests.
const HEAD_PATIENCE: Duration = Duration::from_secs(120);
/// For the requests that are under way at a stop, once the sandboxes are paused.
const LAST_ANSWERS: Duration = Duration::from_secs(10);

/// Where a server's connections come from.
pub enum Clients {
    /// The server accepts them itself.
    Listener(Listener),
    /// The caller accepts them, and has done any TLS handshake.
    Supplied(mpsc::UnboundedReceiver<Box<dyn Stream>>),
}

#[derive(Clone)]
struct Connections {
    router: Router,
    open: Gauge,
    /// Each connection holds a receiver. True says to finish.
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
    let connections = Connections {
        router: router(server),
        open: server.metrics.connections.clone(),
        closing: watch::Sender::new(false),
    };
    let closing = connections.closing.clone();
    match clients {
        Clients::Listener(listener) => {
            tokio::spawn(listener.accept(move |client| connections.clone().answer(client)))
        }
        Clients::Supplied(mut clients) => tokio::spawn(async move {
            while let Some(client) = clients.recv().await {
                tokio::spawn(connections.clone().answer(client));
            }
        }),
    };
    let warm_up = async {
        server.warm_up().await?;
        tracing::info!("ready");
        pending().await
    };
    let outcome: Result<()> = select! {
        failed = warm_up => failed,
        () = stop => Ok(()),
    };
    tracing::info!("stopping");
    let failures = server.suspend().await;
    closing.send_replace(true);
    _ = timeout(LAST_ANSWERS, closing.closed()).await;
    if failures > 0 {
        let detail = format!("{failures} of the sandboxes could not be paused");
        return Err(Code::Internal.because(detail));
    }
    outcome
}

impl Connections {
    async fn answer(self, client: Box<dyn Stream>) {
        let mut closing = self.closing.subscribe();
        let client = Held::new(client, Counted::new(&self.open));
        let service = service_fn(|request| self.router.clone().call(request));
        let connection = (http1::Builder::new().timer(TokioTimer::new()))
            .header_read_timeout(HEAD_PATIENCE)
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

/// Adds one to a gauge while it lasts.
struct Counted(Gauge);

impl Counted {
    fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
