//! The Model Context Protocol.

use std::sync::Arc;

use axum::Router;

use super::Server;

pub fn routes(_: &Arc<Server>) -> Router<Arc<Server>> {
    Router::new()
}
