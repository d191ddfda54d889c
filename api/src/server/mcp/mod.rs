//! The Model Context Protocol, over streamable HTTP and over the standard streams.

mod catalogue;
mod files;
mod report;
mod running;
mod session;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService, stdio};

use self::session::Session;
use super::config::DEFAULT_TEMPLATE;
use super::{Caller, Code, Key, Result, Server};

/// It can draw charts.
pub const PREFERRED_TEMPLATE: &str = "data";

pub fn routes() -> Router<Arc<Server>> {
    Router::new().route("/mcp", any(answer))
}

/// Each request stands alone, as the protocol's newer versions have it.
async fn answer(
    State(server): State<Arc<Server>>,
    Caller(key): Caller,
    request: Request,
) -> Response {
    let body_limit = usize::try_from(server.config.limits.body.0).unwrap_or(usize::MAX);
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        // Clients limit the size of a streamed event to less than a few charts.
        .with_json_response(true)
        .with_max_request_body_bytes(body_limit)
        // A page that rebinds its name to this address still has no key.
        .disable_allowed_hosts();
    let template = match server.template(&key, PREFERRED_TEMPLATE).is_some() {
        true => PREFERRED_TEMPLATE,
        false => DEFAULT_TEMPLATE,
    };
    let session = move || Ok(Session::shared(server.clone(), key.clone(), template));
    let service =
        StreamableHttpService::new(session, Arc::new(NeverSessionManager::default()), config);
    service.handle(request).await.into_response()
}

/// Serves one client, with one sandbox, until its input ends.
pub async fn serve_standard_streams(
    server: Arc<Server>,
    key: Arc<Key>,
    template: &str,
) -> Result<()> {
    // It opens while the model thinks. A failure is reported to the first call.
    if let Some(offer) = server.template(&key, template) {
        tokio::spawn(async move { offer.open().await });
    }
    match Session::private(server, key, template).serve(stdio()).await {
        Ok(service) => Ok(service.waiting().await.map(drop)?),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(Code::Invalid.because(format!("the client doesn't speak MCP: {error}"))),
    }
}
