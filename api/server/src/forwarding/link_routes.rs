//! What servers ask of each other for themselves. Only the link between servers has these routes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::IntoResponse;
use axum::routing::post;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tower_service::Service;

use crate::core::{OWN_REQUEST_HEADER, SandboxAction, Server, Volume, relay};
use crate::http::extract::ServerState;
use crate::{Code, Result};

/// A client's request that another server has passed on goes to `adapters`, whatever its path.
pub fn with_link_routes(server: &Arc<Server>, adapters: Router) -> Router {
    let link_routes = link_routes().with_state(server.clone());
    Router::new().fallback(async move |request: Request| {
        let is_own = request.headers().contains_key(OWN_REQUEST_HEADER);
        let mut router = if is_own { link_routes } else { adapters };
        router.call(request).await
    })
}

fn link_routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/cluster/sandboxes/{id}/{action}", post(apply))
        .route("/cluster/volumes/{id}/store", post(store_volume))
        .route("/cluster/volumes/{id}/mount/{writable}", post(serve_volume))
}

async fn apply(
    server: ServerState,
    Path((id, action)): Path<(String, SandboxAction)>,
) -> Result<StatusCode> {
    // The action follows from a change of the sandbox's key.
    server.catch_up().await?;
    server.sandboxes.apply(&id, action).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Forwarding uploads a volume after any request that may have changed it.
async fn store_volume() -> StatusCode {
    StatusCode::NO_CONTENT
}

async fn serve_volume(
    server: ServerState,
    Path((id, writable)): Path<(String, bool)>,
    request: Request,
) -> Result<impl IntoResponse> {
    let volume: Arc<Volume> = server
        .volumes()
        .get(&id)
        .ok_or_else(|| Code::NotFound.because("the volume was removed"))?;
    let failed = |error| Code::Internal.because(format!("cannot serve a volume: {error}"));
    let (ours, theirs) = UnixStream::pair().map_err(failed)?;
    let theirs = theirs.into_std().map_err(failed)?;
    let jail = server.mounts.jail.clone();
    server
        .volumes()
        .serve(volume.clone(), writable, theirs, jail)
        .await?;
    let claim = volume.claim();
    tokio::spawn(async move {
        let _claim = claim;
        if let Ok(guest) = hyper::upgrade::on(request).await {
            relay(TokioIo::new(guest), ours, volume.until_gone()).await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(CONNECTION, "upgrade"), (UPGRADE, "spacelet")],
    ))
}
