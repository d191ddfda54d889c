//! The first key adds and revokes the others.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::App;
use super::input::{Id, Object, Options};
use super::paging::{Page, Paging, by_age};
use crate::server::config::DEFAULT_PROFILE;
use crate::server::keys::FIRST;
use crate::server::{self, Caller, Code, Result};

const LONGEST_NAME: usize = 128;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyRequest {
    /// A note of whose it is.
    #[schema(max_length = 128)]
    name: String,
    /// The config's profile that holds its quotas and its policy. The default is `default`.
    profile: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Key {
    id: String,
    name: String,
    profile: String,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
pub struct NewKey {
    #[serde(flatten)]
    key: Key,
    /// What requests send. It is shown only now.
    secret: String,
}

fn describe(key: Arc<server::Key>) -> Key {
    let record = key.record.clone();
    Key {
        id: record.id,
        name: record.name,
        profile: record.profile,
        created_at: record.created_at,
    }
}

fn require_first(Caller(key): Caller) -> Result<()> {
    (key.id() == FIRST)
        .then_some(())
        .ok_or_else(|| Code::Forbidden.because("only the first key manages keys"))
}

/// Add a key
#[utoipa::path(post, path = "/v1/keys", tag = "keys", request_body = KeyRequest,
    responses((status = 201, description = "The key and its secret.", body = NewKey)))]
pub async fn add_key(
    server: App,
    caller: Caller,
    Object(request): Object<KeyRequest>,
) -> Result<(StatusCode, Json<NewKey>)> {
    require_first(caller)?;
    if request.name.chars().count() > LONGEST_NAME {
        return Err(Code::Invalid.because(format!("the name is over {LONGEST_NAME} characters")));
    }
    let profile = request.profile.unwrap_or(DEFAULT_PROFILE.into());
    let (key, secret) = server.keys.add(request.name, profile).await?;
    let key = describe(key);
    Ok((StatusCode::CREATED, Json(NewKey { key, secret })))
}

/// List the keys, oldest first
#[utoipa::path(get, path = "/v1/keys", tag = "keys", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Key>)))]
pub async fn list_keys(
    server: App,
    caller: Caller,
    Options(paging): Options<Paging>,
) -> Result<Json<Page<Key>>> {
    require_first(caller)?;
    let keys = server.keys.list().into_iter();
    paging.page(
        keys.map(|key| (by_age(key.record.created_at, key.id()), key)),
        describe,
    )
}

/// Revoke a key, and delete its sandboxes and snapshots
#[utoipa::path(delete, path = "/v1/keys/{key}", tag = "keys", responses((status = 204, description = "They are gone.")))]
pub async fn revoke_key(server: App, caller: Caller, Id(id): Id<String>) -> Result<StatusCode> {
    require_first(caller)?;
    let key = server
        .keys
        .find(&id)
        .ok_or_else(|| Code::NotFound.because(format!("no key has the id {id:?}")))?;
    server.revoke(key).await.map(|()| StatusCode::NO_CONTENT)
}
