//! Sends each request to its adapter, and logs and counts it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderValue, Uri, header};
use axum::middleware::{Next, from_fn_with_state, map_request};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use tokio::task::spawn_blocking;
use tracing::Instrument;

use crate::http::drain::drain_when_dropped;
use crate::http::extract::{Caller, ServerState, header};
use crate::http::idempotency::IdempotencyCache;
use crate::problem::shorten;
use crate::{Code, Problem, Result, Server, e2b, forwarding, mcp, ports, secret, v1};

const REQUEST_ID: &str = "x-request-id";
const METRICS_MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The first segments of Spacelet's own paths. Any other path is taken to be one of E2B's.
const NATIVE_PATHS: [&str; 7] = [
    "cluster",
    "v1",
    "mcp",
    "healthz",
    "readyz",
    "metrics",
    "openapi.json",
];

/// The router for clients, and the one for the other servers of a cluster.
pub fn routers(server: &Arc<Server>, is_ready: Arc<AtomicBool>) -> [Router; 2] {
    let wait_timeout = server.config.limits.queue_wait.0;
    let idempotency = Arc::new(IdempotencyCache::new(wait_timeout, server.cluster.clone()));
    let body_limit = usize::try_from(server.config.limits.body.0).unwrap_or(usize::MAX);
    let by_path = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route(
            "/readyz",
            get(async move |server: ServerState| readiness(&server, &is_ready)),
        )
        .route("/metrics", get(report_metrics))
        .merge(v1::routes())
        .merge(e2b::routes())
        .layer(Extension(idempotency))
        .merge(mcp::routes())
        .fallback(async |uri: Uri| {
            error_response(&uri, Code::NotFound.because("no route has this path"))
        })
        .method_not_allowed_fallback(async |uri: Uri| {
            error_response(
                &uri,
                Code::MethodNotAllowed.because("this path has no such method"),
            )
        })
        .with_state(server.clone());
    // The last layer sees a request first, and all see it before its path is matched.
    let adapters = Router::new()
        .fallback_service(by_path)
        .layer(from_fn_with_state(server.clone(), ports::intercept))
        .layer(from_fn_with_state(server.clone(), e2b::intercept))
        .layer(DefaultBodyLimit::max(body_limit));
    let with_link_routes = forwarding::with_link_routes(server, adapters.clone());
    let [clients, peers] = [adapters, with_link_routes].map(|mut router| {
        if server.cluster.is_some() {
            router = router.layer(from_fn_with_state(server.clone(), forward));
        }
        router
            .layer(from_fn_with_state(server.clone(), log_request))
            .layer(map_request(async |request| drain_when_dropped(request)))
    });
    [clients, peers.layer(Extension(forwarding::FromPeer))]
}

async fn forward(server: ServerState, request: Request, next: Next) -> Response {
    let Some(cluster) = &server.cluster else {
        return next.run(request).await;
    };
    let uri = request.uri().clone();
    let handled = forwarding::handle(&server, cluster, request, next).await;
    handled.unwrap_or_else(|problem| error_response(&uri, problem))
}

/// A server of a cluster stays ready without its database, since it still takes single runs.
fn readiness(server: &Server, is_ready: &AtomicBool) -> Result<&'static str> {
    if server.sandboxes.launcher.is_closed() {
        Err(Problem::server_stopping())
    } else if is_ready.load(SeqCst) {
        Ok("ready\n")
    } else {
        Err(Code::Unavailable.because("the server is starting"))
    }
}

async fn report_metrics(server: ServerState, Caller(key): Caller) -> Result<impl IntoResponse> {
    let text = spawn_blocking(move || server.encode_metrics(key)).await?;
    Ok(([(header::CONTENT_TYPE, METRICS_MEDIA_TYPE)], text))
}

/// An error in the format that the clients of this path can read.
fn error_response(uri: &Uri, problem: Problem) -> Response {
    let first_segment = uri.path().split('/').nth(1).unwrap_or_default();
    if NATIVE_PATHS.contains(&first_segment) {
        problem.into_response()
    } else {
        e2b::respond_to_sdk(problem)
    }
}

/// Gives the request an id, and logs and counts its response. The query may hold a token, so it is
/// not logged.
async fn log_request(server: ServerState, mut request: Request, next: Next) -> Response {
    let start = Instant::now();
    let id = request_id(&request);
    let span = tracing::info_span!(
        "request",
        id,
        key = tracing::field::Empty,
        sandbox = tracing::field::Empty
    );
    let method = request.method().clone();
    let uri = request.uri().clone();
    // A server of a cluster passes requests on while it stops.
    let is_closed = server.sandboxes.launcher.is_closed() && server.cluster.is_none();
    if let (Some(_), Ok(id)) = (&server.cluster, HeaderValue::try_from(&id)) {
        request.headers_mut().insert(REQUEST_ID, id);
    }
    if let Some(link_trace) = &server.link_trace {
        link_trace(&span, request.headers_mut());
    }
    let mut response = if is_closed && uri.path() != "/healthz" {
        error_response(&uri, Problem::server_stopping())
    } else {
        next.run(request).instrument(span.clone()).await
    };
    let status = response.status().as_u16();
    server.metrics.count_request(status);
    let problem = response.extensions().get::<Problem>();
    tracing::info!(
        parent: &span,
        method = &*shorten(method.as_str()),
        path = &*shorten(uri.path()),
        status,
        duration_ms = start.elapsed().as_micros() as f64 / 1000.0,
        error = problem.map(|problem| &*problem.detail),
        "answered"
    );
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

/// The client's id for the request, if it is short and safe to log, and otherwise a random one.
fn request_id(request: &Request) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    match header(request.headers(), REQUEST_ID) {
        Some(id) if (1..=64).contains(&id.len()) && id.bytes().all(is_plain) => id.into(),
        _ => secret::random::<8>().unwrap_or_default(),
    }
}
