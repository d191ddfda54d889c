//! The first key manages the others.

use std::slice;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::{Extension, Json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::extract::{JsonBody, PathId, QueryParams};
use super::paging::{Page, Paging};
use crate::config::DEFAULT_PROFILE;
use crate::core::{KeyUsage, Server};
use crate::http::extract::{Caller, ServerState};
use crate::http::idempotency::IdempotencyCache;
use crate::{Code, Result};

const MAX_NAME_LENGTH: usize = 128;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyRequest {
    /// A note of whose it is.
    #[schema(max_length = 128)]
    name: String,
    /// The config's profile that holds its quotas and its policy. The default is `default`.
    profile: Option<String>,
    /// Lets it see and stop every key's sandboxes.
    #[serde(default)]
    admin: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyChange {
    /// Whether it may see and stop every key's sandboxes.
    admin: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Key {
    id: String,
    name: String,
    profile: String,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    /// Since when it has had no access.
    #[schema(value_type = Option<String>, format = DateTime)]
    revoked_at: Option<Timestamp>,
    /// What its saved sandboxes, snapshots and volumes take of the host's disk.
    stored_bytes: u64,
    /// What its running sandboxes reserve of it.
    reserved_disk_bytes: u64,
    admin: bool,
    usage: KeyUsage,
}

#[derive(Serialize, ToSchema)]
pub struct NewKey {
    #[serde(flatten)]
    key: Key,
    /// What requests send. It is shown only now.
    secret: String,
}

fn describe(server: &Server, key: &crate::core::Key) -> Key {
    let record = key.record();
    let disk = server.admission.disk.used_anywhere_by(key.id());
    Key {
        id: record.id,
        name: record.name,
        profile: record.profile,
        created_at: record.created_at,
        revoked_at: record.revoked_at,
        stored_bytes: disk.stored,
        reserved_disk_bytes: disk.reserved,
        admin: key.is_admin(),
        usage: key.usage.totals(),
    }
}

/// Add a key
#[utoipa::path(post, path = "/v1/keys", tag = "keys", request_body = KeyRequest,
    responses((status = 201, description = "The key and its secret.", body = NewKey)))]
pub async fn add_key(
    server: ServerState,
    Caller(caller): Caller,
    JsonBody(request): JsonBody<KeyRequest>,
) -> Result<(StatusCode, Json<NewKey>)> {
    caller.check_may_manage("keys")?;
    if request.name.chars().count() > MAX_NAME_LENGTH {
        return Err(Code::Invalid.because(format!("the name is over {MAX_NAME_LENGTH} characters")));
    }
    let profile = request.profile.unwrap_or(DEFAULT_PROFILE.into());
    let (key, secret) = server
        .keys
        .add(request.name, profile, request.admin)
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(NewKey {
            key: describe(&server, &key),
            secret,
        }),
    ))
}

/// List the keys, revoked ones too, oldest first
#[utoipa::path(get, path = "/v1/keys", tag = "keys", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Key>)))]
pub async fn list_keys(
    server: ServerState,
    Caller(caller): Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Key>>> {
    caller.check_admin()?;
    let after = paging.after.as_deref().unwrap_or_default();
    // The extra key shows whether there is a next page.
    let keys = server.keys.list(after, paging.limit()? + 1);
    server
        .refresh_usage(&Vec::from_iter(keys.iter().map(|(_, key)| key.clone())))
        .await?;
    paging.page(keys, |key| describe(&server, &key))
}

/// Describe the key of this request, with its usage
#[utoipa::path(get, path = "/v1/key", tag = "keys",
    responses((status = 200, description = "The key.", body = Key)))]
pub async fn get_own_key(server: ServerState, Caller(caller): Caller) -> Result<Json<Key>> {
    server.refresh_usage(slice::from_ref(&caller)).await?;
    Ok(Json(describe(&server, &caller)))
}

/// Make or unmake an admin
#[utoipa::path(patch, path = "/v1/keys/{key}", tag = "keys", request_body = KeyChange,
    responses((status = 200, description = "The key.", body = Key)))]
pub async fn update_key(
    server: ServerState,
    Caller(caller): Caller,
    PathId(id): PathId<String>,
    JsonBody(change): JsonBody<KeyChange>,
) -> Result<Json<Key>> {
    caller.check_may_manage("keys")?;
    let key = server.keys.get(&id)?;
    server.refresh_usage(slice::from_ref(&key)).await?;
    server.set_admin(&key, change.admin).await?;
    Ok(Json(describe(&server, &key)))
}

/// Revoke a key
///
/// Its runs end, its sandboxes are paused, their tokens stop working, and its webhooks are deleted. Its sandboxes, snapshots and volumes are kept.
#[utoipa::path(delete, path = "/v1/keys/{key}", tag = "keys",
    responses((status = 204, description = "It is revoked, or was already.")))]
pub async fn revoke_key(
    server: ServerState,
    Caller(caller): Caller,
    PathId(id): PathId<String>,
) -> Result<StatusCode> {
    caller.check_may_manage("keys")?;
    server.revoke_key(&server.keys.get(&id)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Give a key a new secret
///
/// It keeps all that it owns, and its sandboxes and volumes get new tokens. A revoked key is valid again.
#[utoipa::path(post, path = "/v1/keys/{key}/rotate", tag = "keys",
    responses((status = 200, description = "The key and its new secret.", body = NewKey)))]
pub async fn rotate_key(
    server: ServerState,
    Caller(caller): Caller,
    PathId(id): PathId<String>,
) -> Result<Json<NewKey>> {
    caller.check_may_manage("keys")?;
    let key = server.keys.get(&id)?;
    server.refresh_usage(slice::from_ref(&key)).await?;
    let secret = server.rotate_key(&key).await?;
    Ok(Json(NewKey {
        key: describe(&server, &key),
        secret,
    }))
}

/// Delete a key, with its sandboxes, snapshots and volumes
#[utoipa::path(post, path = "/v1/keys/{key}/purge", tag = "keys",
    responses((status = 204, description = "They are gone.")))]
pub async fn purge_key(
    server: ServerState,
    Extension(idempotency): Extension<Arc<IdempotencyCache>>,
    Caller(caller): Caller,
    PathId(id): PathId<String>,
) -> Result<StatusCode> {
    caller.check_may_manage("keys")?;
    let key = server.keys.get(&id)?;
    // The first key can't be purged, so it keeps its entries.
    if !key.is_first() {
        idempotency.forget(&key);
    }
    server.purge_key(&key).await?;
    Ok(StatusCode::NO_CONTENT)
}
