//! A key's own snapshots, from which sandboxes can start.

use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::extract::{IdempotencyHeader, JsonBody, OwnedSandbox, PathId, QueryParams};
use super::mounts::{self, Mount};
use super::paging::{Page, Paging};
use crate::Result;
use crate::core::{SnapshotRecord, SnapshotSpec, age_cursor};
use crate::http::extract::{Caller, ServerState};
use crate::http::idempotency::IdempotencyCache;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotRequest {
    /// Serves wherever the id does. An older snapshot loses it.
    name: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    /// The id of the sandbox that it was taken of.
    pub sandbox: String,
    cpus: u8,
    memory_bytes: u64,
    disk_bytes: u64,
    /// Sandboxes that start from it get these too. Their files are not part of it.
    mounts: Vec<Mount>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

fn describe(snapshot: Arc<SnapshotRecord>) -> Snapshot {
    Snapshot {
        id: snapshot.id.clone(),
        name: snapshot.name.clone(),
        sandbox: snapshot.sandbox.clone(),
        cpus: snapshot.size.cpus,
        memory_bytes: snapshot.size.memory,
        disk_bytes: snapshot.size.disk,
        mounts: mounts::describe(&snapshot.mounts),
        created_at: snapshot.created_at,
    }
}

/// Save a copy of a sandbox, which goes on
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/snapshots", tag = "snapshots", params(IdempotencyHeader), request_body = Option<SnapshotRequest>,
    responses((status = 201, description = "It is on disk.", body = Snapshot)))]
pub async fn take_snapshot(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
    Extension(idempotency): Extension<Arc<IdempotencyCache>>,
    headers: HeaderMap,
    JsonBody(SnapshotRequest { name }): JsonBody<SnapshotRequest>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let attempt = idempotency.begin(&headers, &entry.key, ("snapshot", &entry.id, &name))?;
    let spec = SnapshotSpec {
        name,
        ..SnapshotSpec::default()
    };
    let snapshot = attempt.take_snapshot(&server, entry, spec).await?;
    Ok((StatusCode::CREATED, Json(describe(snapshot))))
}

/// List the key's snapshots, oldest first
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Snapshot>)))]
pub async fn list_snapshots(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Snapshot>>> {
    paging.page(
        server
            .snapshots
            .list(&key)
            .into_iter()
            .map(|snapshot| (age_cursor(snapshot.created_at, &snapshot.id), snapshot)),
        describe,
    )
}

/// Describe a snapshot
#[utoipa::path(get, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    responses((status = 200, description = "The snapshot.", body = Snapshot)))]
pub async fn get_snapshot(
    server: ServerState,
    Caller(key): Caller,
    PathId(id): PathId<String>,
) -> Result<Json<Snapshot>> {
    Ok(Json(describe(server.snapshots.find(&key, &id)?)))
}

/// Delete a snapshot
///
/// Sandboxes that came from it go on.
#[utoipa::path(delete, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_snapshot(
    server: ServerState,
    Caller(key): Caller,
    PathId(id): PathId<String>,
) -> Result<StatusCode> {
    let snapshot = server.snapshots.find(&key, &id)?;
    server
        .snapshots
        .remove(snapshot)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}
