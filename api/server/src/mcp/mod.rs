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

pub(crate) use self::http::routes;
use self::session::Session;
use super::{Code, Result, Server, keys};

/// The default template for MCP, because it can draw charts.
pub const PREFERRED_TEMPLATE: &str = "data";

/// Serves one client on standard input and output, until its input ends.
///
/// The client gets one sandbox of `template`, which belongs to the server's first key.
pub async fn serve_stdio(server: Arc<Server>, template: &str) -> Result<()> {
    let key = server.keys.find(keys::FIRST);
    let key = key.ok_or_else(|| Code::Internal.because("the server has no first key"))?;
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
