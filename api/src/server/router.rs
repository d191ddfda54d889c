//! Which interface a request is for, and what all requests have in common.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::Instrument;

use super::admission::stopping;
use super::{Caller, Code, Problem, Result, Server, e2b, mcp, metrics, ports, secret, v1};

const REQUEST_ID: &str = "x-request-id";
const SHORT_BODY: u64 = 64 << 10;
const SHORT_BODY_PATIENCE: Duration = Duration::from_secs(120);

pub fn router(server: &Arc<Server>) -> Router {
    let body_limit = usize::try_from(server.config.limits.body.0).unwrap_or(usize::MAX);
    let by_path = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(report_metrics))
        .merge(v1::routes())
        .merge(e2b::routes())
        .merge(mcp::routes())
        .fallback(async || Code::NotFound.because("no route has this path"))
        .method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.because("this path has no such method")
        })
        .with_state(server.clone());
    // The last layer sees a request first, and all see it before its path is matched.
    Router::new()
        .fallback_service(by_path)
        .layer(from_fn_with_state(server.clone(), ports::intercept))
        .layer(from_fn_with_state(server.clone(), e2b::intercept))
        .layer(DefaultBodyLimit::max(body_limit))
        .layer(from_fn(await_short_body))
        .layer(from_fn_with_state(server.clone(), observe))
}

async fn readiness(State(server): State<Arc<Server>>) -> Result<&'static str> {
    match server.is_ready.load(SeqCst) {
        true => Ok("ready\n"),
        false => Err(Code::Unavailable.because("the server is starting")),
    }
}

async fn report_metrics(State(server): State<Arc<Server>>, _: Caller) -> Result<impl IntoResponse> {
    let text = spawn_blocking(move || server.report_metrics()).await?;
    Ok(([(header::CONTENT_TYPE, metrics::MEDIA_TYPE)], text))
}

/// An answer that comes ahead of its request's body ends the connection, unknown to a client that
/// is about to use it again.
async fn await_short_body(request: Request, next: Next) -> Result<Response> {
    let Some(1..=SHORT_BODY) = request.body().size_hint().exact() else {
        return Ok(next.run(request).await);
    };
    let (parts, body) = request.into_parts();
    let read = timeout(SHORT_BODY_PATIENCE, to_bytes(body, usize::MAX)).await;
    let bytes = read.map_err(v1::cut_short)?.map_err(v1::cut_short)?;
    Ok(next
        .run(Request::from_parts(parts, Body::from(bytes)))
        .await)
}

/// Gives the request an id, and logs and counts its answer. The query may hold a token, and is left out.
async fn observe(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let (start, id) = (Instant::now(), request_id(&request));
    let span = tracing::info_span!("request", id, key = tracing::field::Empty);
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let mut response = match server.is_stopping.load(SeqCst) && uri.path() != "/healthz" {
        true => stopping().into_response(),
        false => next.run(request).instrument(span.clone()).await,
    };
    let status = response.status().as_u16();
    server.metrics.count_request(status);
    let problem = response.extensions().get::<Problem>();
    tracing::info!(
        parent: &span,
        method = method.as_str(),
        path = uri.path(),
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

/// The client's own, if it is plain and short.
fn request_id(request: &Request) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (request
        .headers()
        .get(REQUEST_ID)
        .and_then(|id| id.to_str().ok()))
    .filter(|id| (1..=64).contains(&id.len()) && id.bytes().all(is_plain))
    .map_or_else(|| secret::random::<8>().unwrap_or_default(), Into::into)
}
