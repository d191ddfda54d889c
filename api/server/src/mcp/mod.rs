//! The Model Context Protocol, over streamable HTTP and over the standard streams.

mod call;
mod cancellation;
mod checkpoints;
mod display_text;
mod editing;
mod execution;
mod files;
mod http;
mod images;
mod listing;
mod session;
mod shell;
mod tool_output;
mod tools;
mod workspace;

use std::sync::Arc;

use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::stdio;

pub(crate) use self::http::routes;
use self::session::Session;
pub use self::tools::PREFERRED_TEMPLATE;
use crate::core::{FIRST_KEY_ID, Server};
use crate::{Code, Result};

/// Serves one client on standard input and output, until its input ends.
///
/// The client gets one sandbox of `template`, which belongs to the server's first key. Its
/// shell, cells and relative paths start in the first of the server's [mounts](crate::Options::mounts).
pub async fn serve_stdio(server: Arc<Server>, template: &str) -> Result<()> {
    let key = server
        .keys
        .get(FIRST_KEY_ID)
        .map_err(|_| Code::Internal.because("the server has no first key"))?;
    // The template opens before the first call, which reports any failure.
    if let Some(offered) = server.templates.find(&key, template) {
        tokio::spawn(async move { offered.open().await });
    }
    match Session::private(server, key, template).serve(stdio()).await {
        Ok(service) => Ok(service.waiting().await.map(drop)?),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(Code::Invalid.because(format!("the client doesn't speak MCP: {error}"))),
    }
}
