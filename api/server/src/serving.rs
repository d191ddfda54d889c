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
use tokio::task::JoinSet;
use tokio::time::timeout;
use tower_service::Service;

use crate::core::Cluster;
use crate::http::guarded_stream::GuardedStream;
use crate::router::routers;
use crate::sync::lock;
use crate::{Code, Listener, Result, Server};

/// Also how long a connection is kept between requests.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a shutdown waits for unfinished requests, once the sandboxes are paused.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Before that, how long it waits for the requests that it has passed to other servers. Those may have
/// to download the sandboxes first.
const FORWARDING_GRACE_PERIOD: Duration = Duration::from_secs(120);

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

/// Answers `clients` until `stop` completes, and then pauses every running sandbox. In a cluster, the
/// other servers resume those.
///
/// It also stops, with an error, if a template that it needs at the start can't be opened.
pub async fn serve(
    server: &Arc<Server>,
    clients: Clients,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let is_ready = Arc::new(AtomicBool::new(false));
    let [router, peer_router] = routers(server, is_ready.clone());
    let connections = ConnectionHandler {
        router,
        open_count: server.metrics.connections.clone(),
        closing: watch::Sender::new(false),
    };
    let closing = connections.closing.clone();
    let mut link_address = String::new();
    if let Some(cluster) = server.cluster.clone() {
        let peers;
        (peers, link_address) = open_link(server, &cluster)?;
        let connections = ConnectionHandler {
            router: peer_router,
            ..connections.clone()
        };
        peers.accept(move |peer| connections.clone().serve_peer(cluster.clone(), peer));
    }
    clients.accept(move |client| connections.clone().serve(client));
    let mut membership = JoinSet::new();
    let warm_up = async {
        server.templates.catalog.open_at_start().await?;
        server.sandboxes.resume_after_restart().await;
        server.join_cluster(link_address, &mut membership).await?;
        is_ready.store(true, SeqCst);
        tracing::info!("ready");
        pending().await
    };
    let outcome: Result<()> = select! {
        failed = warm_up => failed,
        () = stop => Ok(()),
    };
    tracing::info!("stopping");
    if let Some(cluster) = &server.cluster {
        cluster.begin_drain();
    }
    server.builds.cancel_all();
    let failures = [
        (
            server.sandboxes.shut_down().await,
            "sandboxes could not be paused",
        ),
        (
            server.hand_over_volumes().await,
            "volumes could not be stored",
        ),
    ];
    _ = server.exchange_events().await;
    server.close_events().await;
    closing.send_replace(true);
    if let Some(cluster) = &server.cluster {
        for name in cluster.held_names() {
            _ = cluster.release(&name).await;
        }
        _ = timeout(FORWARDING_GRACE_PERIOD, cluster.awaited.until_unclaimed()).await;
    }
    _ = timeout(SHUTDOWN_GRACE_PERIOD, closing.closed()).await;
    server.keys.store_usage().await;
    server.leave_cluster(membership).await;
    match failures.into_iter().find(|(count, _)| *count > 0) {
        Some((count, what)) => Err(Code::Internal.because(format!("{count} of the {what}"))),
        None => outcome,
    }
}

/// The other servers' connections, and the address that they are told.
fn open_link(server: &Server, cluster: &Cluster) -> Result<(Clients, String)> {
    if let Some(tunnel) = &cluster.options.tunnel
        && let Some(peers) = lock(&tunnel.peers).take()
    {
        return Ok((Clients::Supplied(peers), tunnel.address.clone()));
    }
    let (listener, address) = Listener::bind_link(&server.config, &cluster.stores)?;
    Ok((Clients::Listener(listener), address.to_string()))
}

impl Clients {
    /// Starts a task that calls `serve` for each.
    fn accept<T>(self, serve: impl Fn(Box<dyn Stream>) -> T + Clone + Send + 'static)
    where
        T: Future<Output = ()> + Send + 'static,
    {
        match self {
            Self::Listener(listener) => tokio::spawn(listener.accept(serve)),
            Self::Supplied(mut clients) => tokio::spawn(async move {
                while let Some(client) = clients.recv().await {
                    tokio::spawn(serve(client));
                }
            }),
        };
    }
}

impl ConnectionHandler {
    async fn serve_peer(self, cluster: Arc<Cluster>, peer: Box<dyn Stream>) {
        if let Some(peer) = cluster.link.accept(peer).await {
            self.serve(peer).await;
        }
    }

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
