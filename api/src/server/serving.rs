//! Answers clients from the start to the stop.

use std::future::pending;
use std::time::Duration;
use std::{io, thread};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::metrics::gauge::Gauge;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use spacelet_vmm::proxy::Stream;
use tokio::select;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use tower_service::Service;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use super::front::Front;
use super::held::Held;
use super::hosting::Hosted;
use super::router::router;
use crate::emulated;
use crate::failure::{Failure, Result};

/// Also how long a connection is kept between requests.
const HEAD_PATIENCE: Duration = Duration::from_secs(120);
/// For the requests that are under way at a stop, once the sandboxes are paused.
const LAST_ANSWERS: Duration = Duration::from_secs(10);

/// Sends this process's log to standard error, as lines of JSON.
pub fn start_log() {
    let lines = (tracing_subscriber::fmt::layer().json())
        .flatten_event(true)
        .with_span_list(false)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(io::stderr);
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
    _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(lines).with(ours),
    );
}

#[derive(Clone)]
struct Connections {
    router: Router,
    open: Gauge,
    /// Each connection holds a receiver. True says to finish.
    closing: watch::Sender<bool>,
}

/// Serves `front`, or the outer process's clients, until a signal says to stop.
pub fn serve(mut hosted: Hosted, front: Option<Front>) -> Result<u8> {
    let stop =
        first_signal().map_err(|it| Failure::ours(format!("cannot watch for signals: {it}")))?;
    let (server, clients) = (hosted.server.clone(), hosted.clients.take());
    hosted.run(async {
        let connections = Connections {
            router: router(&server),
            open: server.metrics.connections.clone(),
            closing: watch::Sender::new(false),
        };
        let closing = connections.closing.clone();
        if let Some(front) = front {
            tokio::spawn(front.accept(move |client| connections.clone().answer(client)));
        } else if let Some(mut clients) = clients {
            tokio::spawn(async move {
                while let Some(client) = clients.recv().await {
                    tokio::spawn(connections.clone().answer(Box::new(client)));
                }
            });
        }
        let warm_up = async {
            server.warm_up().await?;
            tracing::info!("ready");
            pending().await
        };
        let outcome: Result<()> = select! {
            failed = warm_up => failed,
            _ = stop => Ok(()),
        };
        tracing::info!("stopping");
        let failures = server.suspend().await;
        closing.send_replace(true);
        _ = timeout(LAST_ANSWERS, closing.closed()).await;
        match failures {
            0 => outcome.map(|()| 0),
            _ => Err(Failure::ours(format!(
                "{failures} of the sandboxes could not be paused"
            ))),
        }
    })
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

/// A second one ends the process at once, unless it is SIGHUP: a closing terminal may send several.
fn first_signal() -> io::Result<oneshot::Receiver<()>> {
    // The outer process sends SIGINT for any of them.
    let is_heard = |&signal: &i32| emulated::has_sockets() || !emulated::is_ignored(signal);
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP].into_iter().filter(is_heard))?;
    let (sender, receiver) = oneshot::channel();
    thread::spawn(move || {
        let mut signals = signals.forever();
        _ = signals.next().map(|_| sender.send(()));
        _ = signals
            .find(|signal| *signal != SIGHUP)
            .map(emulate_default_handler);
    });
    Ok(receiver)
}
