//! A key's own snapshots, from which sandboxes can start.

use std::sync::Arc;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::App;
use super::input::{Id, Object, Options, Owned};
use super::paging::{Page, Paging, by_age};
use super::replays::Idempotency;
use crate::{Caller, Kept, Result};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotRequest {
    /// Serves wherever the id does. An older snapshot loses it.
    name: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Snapshot {
    id: String,
    name: Option<String>,
    /// The id of the sandbox that it was taken of.
    sandbox: String,
    cpus: u8,
    memory_bytes: u64,
    disk_bytes: u64,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
}

fn describe(snapshot: Arc<crate::Snapshot>) -> Snapshot {
    Snapshot {
        id: snapshot.id.clone(),
        name: snapshot.name.clone(),
        sandbox: snapshot.sandbox.clone(),
        cpus: snapshot.shape.cpus,
        memory_bytes: snapshot.shape.memory,
        disk_bytes: snapshot.shape.disk,
        created_at: snapshot.created_at,
    }
}

/// Save a copy of a sandbox, which goes on
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/snapshots", tag = "snapshots", params(Idempotency), request_body = Option<SnapshotRequest>,
    responses((status = 201, description = "It is on disk.", body = Snapshot)))]
pub async fn take_snapshot(
    server: App,
    Owned(entry): Owned,
    headers: HeaderMap,
    Object(SnapshotRequest { name }): Object<SnapshotRequest>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let (maker, key) = (server.clone(), entry.key.clone());
    let claim = Idempotency::of(&headers)?.claim(&server, &key, ("snapshot", &entry.id, &name))?;
    let ids = claim
        .once(async move {
            Ok(vec![
                maker
                    .snapshot(&entry, name, Kept::Everything)
                    .await?
                    .id
                    .clone(),
            ])
        })
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(describe(server.find_snapshot(&key, &ids.concat())?)),
    ))
}

/// List the key's snapshots, oldest first
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Snapshot>)))]
pub async fn list_snapshots(
    server: App,
    Caller(key): Caller,
    Options(paging): Options<Paging>,
) -> Result<Json<Page<Snapshot>>> {
    let snapshots = server.snapshots(&key).into_iter();
    paging.page(
        snapshots.map(|it| (by_age(it.created_at, &it.id), it)),
        describe,
    )
}

/// Describe a snapshot
#[utoipa::path(get, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    responses((status = 200, description = "The snapshot.", body = Snapshot)))]
pub async fn get_snapshot(
    server: App,
    Caller(key): Caller,
    Id(id): Id<String>,
) -> Result<Json<Snapshot>> {
    Ok(Json(describe(server.find_snapshot(&key, &id)?)))
}

/// Delete a snapshot
///
/// Sandboxes that came from it go on.
#[utoipa::path(delete, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_snapshot(
    server: App,
    Caller(key): Caller,
    Id(id): Id<String>,
) -> Result<StatusCode> {
    let snapshot = server.find_snapshot(&key, &id)?;
    server
        .remove_snapshot(&snapshot)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}
