//! A guest's ports, over HTTP and WebSocket.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::future::{join_all, select_all};
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::UnixStream;

use super::origin::Origin;
use super::{Code, Entry, Problem, Reach, Result, Server};

const TOKEN_HEADERS: [&str; 2] = ["spacelet-token", "e2b-traffic-access-token"];
/// For browsers, which can't give a WebSocket headers.
const TOKEN_PARAMETER: &str = "spacelet_token=";
/// How long one side of a WebSocket may outlast the other.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);
const HOP_BY_HOP: [&str; 5] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "upgrade",
];

/// The port and the sandbox's id in a `Host` of `PORT-ID.DOMAIN`.
pub fn addressed(headers: &HeaderMap) -> Option<(u16, &str)> {
    let host = headers.get(header::HOST)?.to_str().ok()?;
    let (port, id) = host.split_once('.')?.0.split_once('-')?;
    let is_id = id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    Some((port.parse().ok().filter(|_| is_id)?, id))
}

/// Takes the requests that name a guest's port in their `Host`, or in a path of
/// `/v1/sandboxes/ID/ports/PORT/`.
pub async fn intercept(
    State(server): State<Arc<Server>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (port, id, origin) = if let Some((port, id)) = addressed(request.headers()) {
        (port, id.to_owned(), Origin::Own)
    } else if let Some((port, id, rest)) = within_path(request.uri()) {
        *request.uri_mut() = rest;
        (port, id, Origin::Shared)
    } else {
        return next.run(request).await;
    };
    let answer = async {
        let entry = server.find_by_token(&id, token(&request), Reach::Ports)?;
        forward(&server, &entry, port, request, origin).await
    };
    answer.await.into_response()
}

fn within_path(uri: &Uri) -> Option<(u16, String, Uri)> {
    let (id, rest) = uri.path().strip_prefix("/v1/sandboxes/")?.split_once('/')?;
    let rest = rest.strip_prefix("ports/")?;
    let (port, path) = rest.split_once('/').unwrap_or((rest, ""));
    let query = uri
        .query()
        .map_or(String::new(), |query| format!("?{query}"));
    Some((
        port.parse().ok()?,
        id.into(),
        format!("/{path}{query}").parse().ok()?,
    ))
}

/// The sandbox's token, if the request has one.
pub fn token(request: &Request) -> Option<&str> {
    let mut parameters = request.uri().query().unwrap_or_default().split('&');
    (TOKEN_HEADERS
        .iter()
        .find_map(|name| request.headers().get(*name)?.to_str().ok()))
    .or_else(|| parameters.find_map(|pair| pair.strip_prefix(TOKEN_PARAMETER)))
}

/// Passes a request, without its token or any key, to a port of the guest. The caller has checked its right to.
pub async fn forward(
    server: &Arc<Server>,
    entry: &Arc<Entry>,
    port: u16,
    mut request: Request,
    origin: Origin,
) -> Result<Response> {
    let closed = |cause: &dyn std::fmt::Display| {
        Code::PortClosed.because(format!(
            "the sandbox is running but its port is not open: {port}: {cause}"
        ))
    };
    let lease = Arc::new(server.lease(entry).await?);
    let stream = lease
        .connect(port)
        .await
        .map_err(|error| match Problem::from(error) {
            problem if matches!(problem.code, Code::Lost | Code::Paused | Code::NotFound) => {
                problem
            }
            problem => closed(&problem),
        })?;
    let stream = (stream
        .set_nonblocking(true)
        .and_then(|()| UnixStream::from_std(stream)))
    .map_err(|error| Code::Internal.because(error))?;
    let (mut sender, connection) =
        (http1::handshake(TokioIo::new(stream)).await).map_err(|error| closed(&error))?;
    let held = lease.clone();
    tokio::spawn(async move {
        _ = connection.with_upgrades().await;
        drop(held);
    });

    let client = request.extensions_mut().remove::<OnUpgrade>();
    *request.uri_mut() = without_token(request.uri());
    withhold_secrets(server, entry, request.headers_mut());
    origin.filter_request(request.headers_mut());
    let upgrades = pass_on(request.headers_mut());
    let mut response = (sender.send_request(request).await).map_err(|error| closed(&error))?;
    pass_on(response.headers_mut());
    origin.filter_response(response.headers_mut());
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let client = (client.filter(|_| upgrades))
            .ok_or_else(|| closed(&"it switched protocols unasked"))?;
        let guest = upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, guest)) = tokio::try_join!(client, guest) {
                join(client, guest).await;
            }
            drop(lease);
        });
    }
    Ok(response.map(Body::new))
}

async fn join(client: Upgraded, guest: Upgraded) {
    let [client, guest] = [client, guest].map(|it| tokio::io::split(TokioIo::new(it)));
    let carry = |(mut from, mut to): (ReadHalf<_>, WriteHalf<_>)| {
        Box::pin(async move {
            _ = tokio::io::copy(&mut from, &mut to).await;
            _ = to.shutdown().await;
        })
    };
    let (.., other) = select_all([(client.0, guest.1), (guest.0, client.1)].map(carry)).await;
    _ = tokio::time::timeout(CLOSE_PATIENCE, join_all(other)).await;
}

/// A client may send its key with every request, and the guest must not learn it.
fn withhold_secrets(server: &Server, entry: &Entry, headers: &mut HeaderMap) {
    let is_secret = |value: &HeaderValue| {
        let text = value.to_str().unwrap_or_default();
        let last_word = text.split_ascii_whitespace().next_back();
        // A browser repeats the page's address in `Referer`.
        text.contains(TOKEN_PARAMETER)
            || last_word.is_some_and(|word| {
                server.keys.by_secret(word).is_some() || entry.reach_of(word).is_some()
            })
    };
    let names = Vec::from_iter(
        headers
            .iter()
            .filter(|(_, value)| is_secret(value))
            .map(|(name, _)| name.clone()),
    );
    for name in names {
        headers.remove(name);
    }
}

/// Removes the headers that concern one connection only. Returns whether it is a WebSocket's start.
fn pass_on(headers: &mut HeaderMap) -> bool {
    let is_websocket = (headers.get(header::UPGRADE))
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    if is_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
    is_websocket
}

fn without_token(uri: &Uri) -> Uri {
    let parameters = uri.query().into_iter().flat_map(|query| query.split('&'));
    let kept = Vec::from_iter(parameters.filter(|pair| !pair.starts_with(TOKEN_PARAMETER)));
    let mark = if kept.is_empty() { "" } else { "?" };
    (format!("{}{mark}{}", uri.path(), kept.join("&")).parse()).unwrap_or_default()
}
