//! Which interface a request is for, and what all requests have in common.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderValue, Uri, header};
use axum::middleware::{Next, from_fn_with_state, map_request};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::task::spawn_blocking;
use tracing::Instrument;

use super::admission::stopping;
use super::problem::shorten;
use super::{Caller, Code, Problem, Result, Server, e2b, mcp, metrics, ports, secret, unread, v1};

const REQUEST_ID: &str = "x-request-id";
/// Any other path is taken to be one of E2B's.
const OUR_PATHS: [&str; 6] = ["v1", "mcp", "healthz", "readyz", "metrics", "openapi.json"];

pub fn router(server: &Arc<Server>) -> Router {
    let body_limit = usize::try_from(server.config.limits.body.0).unwrap_or(usize::MAX);
    let by_path = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(report_metrics))
        .merge(v1::routes())
        .merge(e2b::routes())
        .merge(mcp::routes())
        .fallback(async |uri: Uri| refuse(&uri, Code::NotFound.because("no route has this path")))
        .method_not_allowed_fallback(async |uri: Uri| {
            refuse(
                &uri,
                Code::MethodNotAllowed.because("this path has no such method"),
            )
        })
        .with_state(server.clone());
    // The last layer sees a request first, and all see it before its path is matched.
    Router::new()
        .fallback_service(by_path)
        .layer(from_fn_with_state(server.clone(), ports::intercept))
        .layer(from_fn_with_state(server.clone(), e2b::intercept))
        .layer(DefaultBodyLimit::max(body_limit))
        .layer(from_fn_with_state(server.clone(), observe))
        .layer(map_request(async |request| {
            unread::drain_when_dropped(request)
        }))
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

/// Answers in the form that the clients of this path can read.
fn refuse(uri: &Uri, problem: Problem) -> Response {
    let first_segment = uri.path().split('/').nth(1).unwrap_or_default();
    if OUR_PATHS.contains(&first_segment) {
        problem.into_response()
    } else {
        e2b::respond_to_sdk(problem)
    }
}

/// Gives the request an id, and logs and counts its answer. The query may hold a token, and is left out.
async fn observe(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let (start, id) = (Instant::now(), request_id(&request));
    let span = tracing::info_span!("request", id, key = tracing::field::Empty);
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let mut response = match server.is_stopping.load(SeqCst) && uri.path() != "/healthz" {
        true => refuse(&uri, stopping()),
        false => next.run(request).instrument(span.clone()).await,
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
