//! Checks one HTTP request, and rewrites it for the server.

use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HOST, HeaderValue, PROXY_AUTHORIZATION, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::http::uri::Scheme;
use hyper::{Method, Uri, Version};

use crate::Policy;
use crate::destination::Destination;
use crate::error::shorten;
use crate::headers::{HOP_BY_HOP, has_token, overrides_request_line};
use crate::policy::Upstream;
use crate::refusal::Refusal;

pub(super) fn check(
    request: &Parts,
    policy: &Policy,
    destination: &Destination,
    forward_proxy: Option<&Upstream>,
) -> Result<(), Refusal> {
    if request.method == Method::CONNECT {
        return Err(Refusal::denied(
            "CONNECT would open a tunnel to another host",
        ));
    }
    check_host(request, destination)?;
    let has_secret = policy.has_secret(destination)
        || forward_proxy.is_some_and(|upstream| upstream.credentials.is_some());
    if has_secret
        && ["TRACE", "TRACK"]
            .iter()
            .any(|method| method.eq_ignore_ascii_case(request.method.as_str()))
    {
        return Err(Refusal::denied("TRACE would echo the secret"));
    }
    if (has_secret || policy.limits_requests(destination))
        && let Some(header) = request
            .headers
            .keys()
            .find(|name| overrides_request_line(name))
    {
        return Err(Refusal::denied(format!(
            "the header {header} would override the request line"
        )));
    }
    policy.check_request(destination, &request.method, request.uri.path())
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
    for named_host in in_target
        .into_iter()
        .chain(in_headers)
        .map(String::from_utf8_lossy)
    {
        if !destination.is_named_by(&named_host) {
            let named_host = shorten(named_host.rsplit('@').next().unwrap_or_default());
            return Err(Refusal::denied(format!(
                "its request is for {named_host:?}, another host"
            )));
        }
        is_named = true;
    }
    if is_named || request.version == Version::HTTP_10 {
        return Ok(());
    }
    Err(Refusal::denied("its request has no Host header"))
}

/// Rewrites a checked HTTP/1 request so that the server can read it in only one way.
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
        .find(|token| has_token(headers, "connection", token));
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

/// Rewrites a request for the upstream proxy, which takes the destination from the request's
/// target.
pub(super) fn rewrite_for_forward_proxy(
    request: &mut Parts,
    forward_proxy: &Upstream,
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
    request.uri = uri
        .build()
        .ok()
        .filter(|_| path.starts_with('/'))
        .ok_or_else(|| Refusal::failed("the upstream proxy can't be asked for this target"))?;
    if let Some(credentials) = &forward_proxy.credentials {
        request
            .headers
            .insert(PROXY_AUTHORIZATION, credentials.clone());
    }
    Ok(())
}
