//! Judges one HTTP request, and readies it for the server.

use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION,
    TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::http::uri::Scheme;
use hyper::{Method, Uri, Version};

use crate::Policy;
use crate::error::shorten;
use crate::name::Destination;
use crate::refusal::Refusal;
use crate::upstream::Upstream;

/// Headers meant for the next hop alone.
pub(crate) const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "upgrade",
];
/// Many frameworks obey these rather than the request line.
const METHOD_OVERRIDES: [&str; 3] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
];
const TARGET_OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];

pub(super) fn judge(
    request: &Parts,
    policy: &Policy,
    destination: &Destination,
    forwarder: Option<&Upstream>,
) -> Result<(), Refusal> {
    if request.method == Method::CONNECT {
        return Err(Refusal::denied(
            "CONNECT would open a tunnel to another host",
        ));
    }
    check_host(request, destination)?;
    let has_secret = policy.injections(destination).next().is_some()
        || forwarder.is_some_and(|it| it.credentials.is_some());
    if has_secret
        && ["TRACE", "TRACK"]
            .iter()
            .any(|it| it.eq_ignore_ascii_case(request.method.as_str()))
    {
        return Err(Refusal::denied("TRACE would echo the secret"));
    }
    if (has_secret || policy.limits_requests(destination))
        && let Some(header) = request.headers.keys().find(|name| is_override(name))
    {
        return Err(Refusal::denied(format!(
            "the header {header} would override the request line"
        )));
    }
    policy.judge_request(destination, &request.method, request.uri.path())
}

/// CGI and its heirs read `_`, and some of them any punctuation, as they read `-`.
fn is_override(name: &HeaderName) -> bool {
    let words = || name.as_str().split(|c: char| !c.is_ascii_alphanumeric());
    let mut overrides = METHOD_OVERRIDES.iter().chain(&TARGET_OVERRIDES);
    overrides.any(|known| words().eq(known.split('-')))
}

/// A server may go by the target's authority or by any `Host`, so all must name the destination.
fn check_host(request: &Parts, destination: &Destination) -> Result<(), Refusal> {
    let in_target = request
        .uri
        .authority()
        .map(|authority| authority.as_str().as_bytes());
    let in_headers = request
        .headers
        .get_all(HOST)
        .into_iter()
        .map(HeaderValue::as_bytes);
    let mut is_named = false;
    for claim in in_target
        .into_iter()
        .chain(in_headers)
        .map(String::from_utf8_lossy)
    {
        if !destination.is_named_by(&claim) {
            let claim = shorten(claim.rsplit('@').next().unwrap_or_default());
            return Err(Refusal::denied(format!(
                "its request is for {claim:?}, another host"
            )));
        }
        is_named = true;
    }
    if is_named || request.version == Version::HTTP_10 {
        return Ok(());
    }
    Err(Refusal::denied("its request has no Host header"))
}

/// Rewrites a judged HTTP/1 request so that the server can read it in only one way.
pub(super) fn normalize_http1(request: &mut Parts, destination: &Destination) {
    let in_target = request
        .uri
        .authority()
        .and_then(|authority| authority.as_str().parse().ok());
    let host = in_target
        .or_else(|| request.headers.get(HOST).cloned())
        .or_else(|| destination.to_string().parse().ok());
    let headers = &mut request.headers;
    if let Some(host) = host {
        headers.insert(HOST, host);
    }
    if request.uri.authority().is_some() {
        request.uri = request
            .uri
            .path_and_query()
            .cloned()
            .map(Uri::from)
            .unwrap_or_default();
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    // `Connection` is rebuilt, since it could otherwise tell a server's front end to drop `Host`.
    // Only WebSocket may take over the connection: h2c would carry requests that nobody checks.
    let is_websocket =
        has_token(headers, "upgrade", "websocket") && has_token(headers, "connection", "upgrade");
    let option = ["close", "keep-alive"]
        .into_iter()
        .find(|it| has_token(headers, "connection", it));
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    if is_websocket {
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    } else if let Some(option) = option {
        headers.insert(CONNECTION, HeaderValue::from_static(option));
    }
}

/// Addresses a request to an upstream proxy, which takes the destination from its target.
pub(super) fn address_to_forwarder(
    request: &mut Parts,
    forwarder: &Upstream,
    destination: &Destination,
) -> Result<(), Refusal> {
    let path = request
        .uri
        .path_and_query()
        .map_or("/", |path| path.as_str());
    let uri = Uri::builder()
        .scheme(Scheme::HTTP)
        .authority(destination.host.to_string())
        .path_and_query(path);
    request.uri = (uri.build().ok().filter(|_| path.starts_with('/')))
        .ok_or_else(|| Refusal::failed("the upstream proxy can't be asked for this target"))?;
    if let Some(credentials) = &forwarder.credentials {
        request
            .headers
            .insert(PROXY_AUTHORIZATION, credentials.clone());
    }
    Ok(())
}

pub(super) fn has_token(headers: &HeaderMap, name: &str, token: &str) -> bool {
    let lists = headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok());
    lists
        .flat_map(|list| list.split(','))
        .any(|item| item.trim().eq_ignore_ascii_case(token))
}
