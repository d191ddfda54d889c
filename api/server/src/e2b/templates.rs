//! Finds, tags and removes templates.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::extract::{ApiKey, JsonBody};
use super::listing::template_name;
use crate::core::{DEFAULT_TAG, split_tag};
use crate::http::extract::ServerState;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AssignTags {
    target: String,
    tags: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveTags {
    name: String,
    tags: Vec<String>,
}

/// Says whether a sandbox can start from a template or a snapshot of this name.
pub async fn find(
    server: ServerState,
    ApiKey(key): ApiKey,
    reference: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let Path(reference) = reference.map_err(E2bError::invalid)?;
    let (name, tag) = split_tag(&reference);
    let owned = server.templates.owned.get(&key, name);
    let id = match owned.filter(|record| name == reference || record.build(tag).is_some()) {
        Some(record) => record.id.clone(),
        None => match server
            .templates
            .find(&key, template_name(&server, &key, &reference))
        {
            Some(offered) => offered.name.clone(),
            None => server.snapshots.find(&key, &reference)?.id.clone(),
        },
    };
    Ok(Json(json!({"templateID": id, "public": false})))
}

pub async fn list_tags(
    server: ServerState,
    ApiKey(key): ApiKey,
    Path(id): Path<String>,
) -> Result<Json<Vec<Value>>> {
    let record = server.templates.owned.find(&key, &id)?;
    let tags = record.tags.iter();
    Ok(Json(Vec::from_iter(tags.map(
        |(tag, build)| json!({"tag": tag, "buildID": build.id, "createdAt": build.created_at}),
    ))))
}

pub async fn assign_tags(
    server: ServerState,
    ApiKey(key): ApiKey,
    JsonBody(change): JsonBody<AssignTags>,
) -> Result<(StatusCode, Json<Value>)> {
    // A tag may be written with the template's name.
    let prefix = format!("{}:", split_tag(&change.target).0);
    let without_name = |tag: &String| tag.strip_prefix(&prefix).unwrap_or(tag).to_owned();
    let tags = Vec::from_iter(change.tags.iter().map(without_name));
    let build_id = server
        .templates
        .owned
        .assign_tags(&key, &change.target, tags.clone())
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(json!({"tags": tags, "buildID": build_id})),
    ))
}

pub async fn remove_tags(
    server: ServerState,
    ApiKey(key): ApiKey,
    JsonBody(change): JsonBody<RemoveTags>,
) -> Result<StatusCode> {
    if change.tags.iter().any(|tag| tag == DEFAULT_TAG) {
        return Err(E2bError::invalid(
            "the default tag can only be removed with its template",
        ));
    }
    server
        .templates
        .owned
        .remove_tags(&key, &change.name, change.tags)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// E2B treats a snapshot as a template.
pub async fn remove(
    server: ServerState,
    ApiKey(key): ApiKey,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    match server.snapshots.find(&key, &id) {
        Ok(snapshot) => server.snapshots.remove(snapshot).await?,
        Err(_) => server.templates.owned.remove(&key, &id).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}
