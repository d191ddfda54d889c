//! Forwards HTTP requests and WebSockets to a guest's port.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::response::Response;
use futures_util::future::{join_all, select_all};
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::UnixStream;

use super::extract::header;
use super::origin::Origin;
use crate::core::{SandboxEntry, Server};
use crate::{Code, Problem, Result};

const TOKEN_HEADERS: [&str; 2] = ["spacelet-token", "e2b-traffic-access-token"];
/// For browsers, which can't give a WebSocket headers.
const TOKEN_PARAMETER: &str = "spacelet_token=";
/// How long one side of a WebSocket may outlast the other.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HOST_BYTES: usize = 260;
const HOP_BY_HOP: [&str; 5] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "upgrade",
];

/// The port and the sandbox's id in a `Host` of `PORT-ID.DOMAIN`.
pub fn parse_host(headers: &HeaderMap) -> Option<(u16, &str)> {
    let (port, id) = header(headers, "host")?
        .split_once('.')?
        .0
        .split_once('-')?;
    if id.len() != 16 || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    Some((port.parse().ok()?, id))
}

/// The sandbox's token, if the request has one.
pub fn token(request: &Request) -> Option<&str> {
    let mut parameters = request.uri().query().unwrap_or_default().split('&');
    TOKEN_HEADERS
        .iter()
        .find_map(|name| header(request.headers(), name))
        .or_else(|| parameters.find_map(|pair| pair.strip_prefix(TOKEN_PARAMETER)))
}

/// E2B's clients expect 403 from a port whose token is missing or wrong.
pub fn as_forbidden(problem: Problem) -> Problem {
    match problem.code {
        Code::Unauthorized => Code::Forbidden.because(problem),
        _ => problem,
    }
}

/// The `Host` that a sandbox's `mask` gives a request to `port`, unless that is no valid host.
pub fn masked_host(mask: &str, port: u16) -> Option<HeaderValue> {
    let host = mask.replace("${PORT}", &port.to_string());
    let is_valid = host.len() <= MAX_HOST_BYTES && !host.contains('@');
    host.parse::<Authority>().ok().filter(|_| is_valid)?;
    host.parse().ok()
}

/// Passes a request, without its token or any key, to a port of the guest. The caller must have
/// checked the request's token.
pub async fn forward(
    server: &Arc<Server>,
    entry: &Arc<SandboxEntry>,
    port: u16,
    mut request: Request,
    origin: Origin,
) -> Result<Response> {
    let port_closed = |cause: &dyn std::fmt::Display| {
        Code::PortClosed.because(format!(
            "the sandbox is running but its port is not open: {port}: {cause}"
        ))
    };
    let lease = Arc::new(server.sandboxes.lease(entry).await?);
    let stream = lease
        .connect(port)
        .await
        .map_err(|error| match Problem::from(error) {
            problem if matches!(problem.code, Code::Lost | Code::Paused | Code::NotFound) => {
                problem
            }
            problem => port_closed(&problem),
        })?;
    let stream = stream
        .set_nonblocking(true)
        .and_then(|()| UnixStream::from_std(stream))
        .map_err(|error| Code::Internal.because(error))?;
    let (mut sender, connection) = http1::Builder::new()
        // Small servers often compare a header's name with its usual spelling.
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(|error| port_closed(&error))?;
    let connection_lease = lease.clone();
    tokio::spawn(async move {
        _ = connection.with_upgrades().await;
        drop(connection_lease);
    });

    let client = request.extensions_mut().remove::<OnUpgrade>();
    *request.uri_mut() = without_token(request.uri());
    remove_secrets(server, entry, request.headers_mut());
    origin.filter_request(request.headers_mut());
    let masked = entry.read(|record| masked_host(record.host_mask.as_ref()?, port));
    if let Some(masked) = masked
        && let Some(original) = request.headers_mut().insert(header::HOST, masked)
    {
        request.headers_mut().insert("x-forwarded-host", original);
    }
    let wants_upgrade = remove_hop_by_hop(request.headers_mut());
    let mut response = sender
        .send_request(request)
        .await
        .map_err(|error| port_closed(&error))?;
    remove_hop_by_hop(response.headers_mut());
    origin.filter_response(response.headers_mut());
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let client = match client {
            Some(client) if wants_upgrade => client,
            _ => return Err(port_closed(&"it switched protocols unasked")),
        };
        let guest = upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, guest)) = tokio::try_join!(client, guest) {
                relay_websocket(client, guest).await;
            }
            drop(lease);
        });
    }
    Ok(response.map(Body::new))
}

async fn relay_websocket(client: Upgraded, guest: Upgraded) {
    let (client_reader, client_writer) = tokio::io::split(TokioIo::new(client));
    let (guest_reader, guest_writer) = tokio::io::split(TokioIo::new(guest));
    let copy = |(mut reader, mut writer): (ReadHalf<_>, WriteHalf<_>)| {
        Box::pin(async move {
            _ = tokio::io::copy(&mut reader, &mut writer).await;
            _ = writer.shutdown().await;
        })
    };
    let directions = [(client_reader, guest_writer), (guest_reader, client_writer)];
    let (.., unfinished) = select_all(directions.map(copy)).await;
    _ = tokio::time::timeout(CLOSE_TIMEOUT, join_all(unfinished)).await;
}

/// A client may send its key with every request, and the guest must not learn it.
fn remove_secrets(server: &Server, entry: &SandboxEntry, headers: &mut HeaderMap) {
    let is_secret = |value: &HeaderValue| {
        let text = value.to_str().unwrap_or_default();
        let last_word = text.split_ascii_whitespace().next_back();
        // A browser repeats the page's address in `Referer`.
        text.contains(TOKEN_PARAMETER)
            || last_word.is_some_and(|word| {
                server.keys.find_by_secret(word).is_some() || entry.scope_of(word).is_some()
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

/// Removes the headers that concern one connection only. Returns whether they open a WebSocket.
fn remove_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let is_websocket = headers
        .get(header::UPGRADE)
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
    let target = match kept.as_slice() {
        [] => uri.path().to_owned(),
        pairs => format!("{}?{}", uri.path(), pairs.join("&")),
    };
    target.parse().unwrap_or_default()
}
