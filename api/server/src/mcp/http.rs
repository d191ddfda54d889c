//! Streamable HTTP. Each request stands alone, as the protocol's newer versions have it.
//!
//! A client of those cancels a call by closing its request. An older one sends a notification, which
//! names the call by a number that other clients use too. So each client gets a session id, of which
//! nothing is stored.

use std::sync::{Arc, Mutex, Weak};

use axum::body::Body;
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Extension, Router};
use rmcp::model::RequestId;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use tokio::sync::Notify;

use super::PREFERRED_TEMPLATE;
use super::session::Session;
use crate::config::DEFAULT_TEMPLATE;
use crate::v1::Whole;
use crate::{Caller, Code, Result, Server, lock, secret};

const SESSION_HEADER: &str = "mcp-session-id";
/// Of each name and id, since errors repeat them.
const MAX_NAME_BYTES: usize = 256;

/// The parts of a JSON-RPC message that concern the transport.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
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

#[derive(PartialEq)]
struct CallId {
    key: String,
    session: Option<HeaderValue>,
    request: RequestId,
}

/// A call that is under way.
pub struct Pending {
    id: CallId,
    pub cancellation: Notify,
}

#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<Weak<Pending>>>>);

pub fn routes() -> Router<Arc<Server>> {
    Router::new().route("/mcp", any(answer).layer(Extension(Calls::default())))
}

async fn answer(
    State(server): State<Arc<Server>>,
    Extension(calls): Extension<Calls>,
    Caller(key): Caller,
    request: Request,
) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let Whole(body) = Whole::from_request(Request::new(body), &server).await?;
    // The service says what is wrong with any other body.
    let outline: Outline = serde_json::from_slice(&body).unwrap_or_default();
    outline.check_lengths(&parts.headers)?;
    let call_id = |request| CallId {
        key: key.id().into(),
        session: parts.headers.get(SESSION_HEADER).cloned(),
        request,
    };
    if outline.method == "notifications/cancelled"
        && let Some(request) = outline.params.request_id
    {
        calls.cancel(&call_id(request));
    }
    let pending = outline.id.map(|request| calls.add(call_id(request)));

    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        // Clients take less in a streamed event, so only a call that has sent progress is streamed.
        .with_json_response(true)
        .with_max_request_body_bytes(body.len())
        // A page that rebinds its name to this address still has no key.
        .disable_allowed_hosts();
    let template = match server.template(&key, PREFERRED_TEMPLATE) {
        Some(_) => PREFERRED_TEMPLATE,
        None => DEFAULT_TEMPLATE,
    };
    let session = move || {
        let pending = pending.clone();
        Ok(Session::shared(
            server.clone(),
            key.clone(),
            template,
            pending,
        ))
    };
    let service =
        StreamableHttpService::new(session, Arc::new(NeverSessionManager::default()), config);
    let request = Request::from_parts(parts, Body::from(body));
    let response = service.handle(request).await;
    if outline.method == "initialize" {
        return Ok(([(SESSION_HEADER, secret::random::<16>()?)], response).into_response());
    }
    Ok(response.into_response())
}

impl Outline {
    fn check_lengths(&self, headers: &HeaderMap) -> Result<()> {
        let id = self
            .id
            .as_ref()
            .map(RequestId::to_string)
            .unwrap_or_default();
        let parameters = &self.params;
        let texts = [
            &id,
            &self.method,
            &parameters.name,
            &parameters.protocol_version,
        ];
        let headers = (headers.iter()).filter(|(name, _)| name.as_str().starts_with("mcp-"));
        let mut lengths =
            (texts.into_iter().map(String::len)).chain(headers.map(|(_, value)| value.len()));
        if lengths.any(|length| length > MAX_NAME_BYTES) {
            let detail = format!("an id, a name or a version is over {MAX_NAME_BYTES} bytes");
            return Err(Code::Invalid.because(detail));
        }
        Ok(())
    }
}

impl Calls {
    fn add(&self, id: CallId) -> Arc<Pending> {
        let cancellation = Notify::new();
        let call = Arc::new(Pending { id, cancellation });
        let mut calls = lock(&self.0);
        calls.retain(|other| other.strong_count() > 0);
        calls.push(Arc::downgrade(&call));
        call
    }

    /// Without session ids two calls may match, and then it is unknown which is meant.
    fn cancel(&self, id: &CallId) {
        let calls = lock(&self.0);
        let matches = calls.iter().filter_map(Weak::upgrade);
        if let [call] = &Vec::from_iter(matches.filter(|call| call.id == *id))[..] {
            call.cancellation.notify_one();
        }
    }
}
