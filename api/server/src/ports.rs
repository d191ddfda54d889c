//! Routes requests to the guest's port that their `Host` or their path names.

use axum::extract::Request;
use axum::http::Uri;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::core::TokenScope;
use crate::http::extract::ServerState;
use crate::http::guest_ports::{as_forbidden, forward, parse_host, token};
use crate::http::origin::Origin;

/// Handles a request with a `Host` of `PORT-ID.DOMAIN`, or a path under
/// `/v1/sandboxes/ID/ports/PORT/`. Passes any other request on.
pub async fn intercept(server: ServerState, mut request: Request, next: Next) -> Response {
    let (port, id, origin) = if let Some((port, id)) = parse_host(request.headers()) {
        (port, id.to_owned(), Origin::Dedicated)
    } else if let Some((port, id, guest_uri)) = parse_path(request.uri()) {
        *request.uri_mut() = guest_uri;
        (port, id, Origin::Shared)
    } else {
        return next.run(request).await;
    };
    match server
        .sandboxes
        .find_by_token(&id, token(&request), TokenScope::Ports)
    {
        Ok(entry) => forward(&server, &entry, port, request, origin)
            .await
            .into_response(),
        Err(problem) if origin == Origin::Dedicated => as_forbidden(problem).into_response(),
        Err(problem) => problem.into_response(),
    }
}

/// The port, the sandbox's id, and the URI to send to the guest.
fn parse_path(uri: &Uri) -> Option<(u16, String, Uri)> {
    let (id, rest) = uri.path().strip_prefix("/v1/sandboxes/")?.split_once('/')?;
    let rest = rest.strip_prefix("ports/")?;
    let (port, path) = rest.split_once('/').unwrap_or((rest, ""));
    let query = uri
        .query()
        .map(|query| format!("?{query}"))
        .unwrap_or_default();
    Some((
        port.parse().ok()?,
        id.into(),
        format!("/{path}{query}").parse().ok()?,
    ))
}
