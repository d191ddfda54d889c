//! The E2B protocol.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use super::Server;

/// The routes that are matched by path, beside our own.
pub fn routes(_: &Arc<Server>) -> Router<Arc<Server>> {
    Router::new()
}

/// The state of [`intercept`].
pub fn planes(server: &Arc<Server>) -> Arc<Server> {
    server.clone()
}

/// Sees each request ahead of the guests' ports and of any route.
pub async fn intercept(_: State<Arc<Server>>, request: Request, next: Next) -> Response {
    next.run(request).await
}
