//! Streamable HTTP. Each request stands alone, as the protocol's newer versions have it.
//!
//! A newer client cancels a call by closing its request. An older client sends a notification, which
//! names the call by a number that other clients use too. So each client gets a session id, although
//! the server stores nothing about it.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Extension, Router};
use rmcp::model::RequestId;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;

use super::cancellation::{CallId, PendingCalls};
use super::session::Session;
use super::tools::PREFERRED_TEMPLATE;
use crate::config::DEFAULT_TEMPLATE;
use crate::core::Server;
use crate::http::extract::{Caller, ServerState, read_body};
use crate::{Code, Result, secret};

const SESSION_HEADER: &str = "mcp-session-id";
/// The limit on each name and id, since errors repeat them.
const MAX_NAME_BYTES: usize = 256;

/// The parts of a JSON-RPC message that concern the transport.
#[derive(Default, Deserialize)]
#[serde(default)]
struct MessageHeader {
    id: Option<RequestId>,
    method: String,
    params: Parameters,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Parameters {
    request_id: Option<RequestId>,
    name: String,
    protocol_version: String,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new().route(
        "/mcp",
        any(handle).layer(Extension(PendingCalls::default())),
    )
}

async fn handle(
    server: ServerState,
    Extension(calls): Extension<PendingCalls>,
    Caller(key): Caller,
    request: Request,
) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let body = read_body(&server, body).await?;
    // If the body doesn't parse, rmcp's service reports that.
    let message: MessageHeader = serde_json::from_slice(&body).unwrap_or_default();
    message.check_lengths(&parts.headers)?;
    let call_id = |request| CallId {
        key: key.id().into(),
        session: parts.headers.get(SESSION_HEADER).cloned(),
        request,
    };
    if message.method == "notifications/cancelled"
        && let Some(request) = message.params.request_id
    {
        calls.cancel(&call_id(request));
    }
    let pending = message.id.map(|request| calls.add(call_id(request)));

    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        // Clients accept less in a streamed event, so only a call that has sent progress is streamed.
        .with_json_response(true)
        .with_max_request_body_bytes(body.len())
        // A page that uses DNS rebinding to reach this address still has no key.
        .disable_allowed_hosts();
    let template = match server.templates.find(&key, PREFERRED_TEMPLATE) {
        Some(_) => PREFERRED_TEMPLATE,
        None => DEFAULT_TEMPLATE,
    };
    let session = move || {
        Ok(Session::shared(
            server.0.clone(),
            key.clone(),
            template,
            pending.clone(),
        ))
    };
    let service =
        StreamableHttpService::new(session, Arc::new(NeverSessionManager::default()), config);
    let response = service
        .handle(Request::from_parts(parts, Body::from(body)))
        .await;
    if message.method == "initialize" {
        return Ok(([(SESSION_HEADER, secret::random::<16>()?)], response).into_response());
    }
    Ok(response.into_response())
}

impl MessageHeader {
    fn check_lengths(&self, headers: &HeaderMap) -> Result<()> {
        let id = self
            .id
            .as_ref()
            .map(RequestId::to_string)
            .unwrap_or_default();
        let texts = [
            &id,
            &self.method,
            &self.params.name,
            &self.params.protocol_version,
        ];
        let headers = headers
            .iter()
            .filter(|(name, _)| name.as_str().starts_with("mcp-"));
        let mut lengths = texts
            .into_iter()
            .map(String::len)
            .chain(headers.map(|(_, value)| value.len()));
        if lengths.any(|length| length > MAX_NAME_BYTES) {
            return Err(Code::Invalid.because(format!(
                "an id, a name or a version is over {MAX_NAME_BYTES} bytes"
            )));
        }
        Ok(())
    }
}
