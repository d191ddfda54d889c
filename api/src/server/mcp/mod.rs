//! The Model Context Protocol, over streamable HTTP and over the standard streams.

mod catalogue;
mod files;
mod http;
mod images;
mod report;
mod running;
mod session;

use std::sync::Arc;

use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::stdio;

pub use self::http::routes;
use self::session::Session;
use super::{Code, Key, Result, Server};

/// It can draw charts.
pub const PREFERRED_TEMPLATE: &str = "data";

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
