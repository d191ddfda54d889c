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

use crate::core::{SandboxAction, Server, Volume, relay};
use crate::http::extract::ServerState;
use crate::{Code, Result};

pub fn link_routes() -> Router<Arc<Server>> {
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
    tokio::spawn(async move {
        if let Ok(guest) = hyper::upgrade::on(request).await {
            relay(TokioIo::new(guest), ours, volume.until_gone()).await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(CONNECTION, "upgrade"), (UPGRADE, "spacelet")],
    ))
}
