//! Creates, lists and removes volumes, and mounts them.

use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::extract::{ApiKey, JsonBody};
use super::listing::domain;
use crate::core::{MountRecord, MountSource, Volume};
use crate::http::extract::ServerState;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Create {
    name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    name: String,
    path: String,
}

impl From<VolumeMount> for MountRecord {
    /// E2B has no read-only mounts.
    fn from(mount: VolumeMount) -> Self {
        Self {
            source: MountSource::Volume(mount.name),
            path: mount.path,
            writable: true,
        }
    }
}

pub async fn create(
    server: ServerState,
    ApiKey(key): ApiKey,
    headers: HeaderMap,
    JsonBody(new): JsonBody<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let volume = server.volumes().create(&key, new.name).await?;
    Ok((StatusCode::CREATED, connection_info(&volume, &headers)))
}

pub async fn list(server: ServerState, ApiKey(key): ApiKey) -> Json<Vec<Value>> {
    Json(server.volumes().list(&key).iter().map(summary).collect())
}

pub async fn describe(
    server: ServerState,
    ApiKey(key): ApiKey,
    id: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
) -> Result<Json<Value>> {
    let Path(id) = id.map_err(E2bError::invalid)?;
    let volume = server.volumes().find_by_id(&key, &id)?;
    Ok(connection_info(&volume, &headers))
}

pub async fn remove(
    server: ServerState,
    ApiKey(key): ApiKey,
    id: Result<Path<String>, PathRejection>,
) -> Result<StatusCode> {
    let Path(id) = id.map_err(E2bError::invalid)?;
    let volume = server.volumes().find_by_id(&key, &id)?;
    server.remove_volume(&key, volume).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn summary(volume: &Arc<Volume>) -> Value {
    json!({"volumeID": volume.record.id, "name": volume.record.name})
}

/// Without the domain, a client that has no URL for volumes would send the token and the files to E2B.
fn connection_info(volume: &Arc<Volume>, headers: &HeaderMap) -> Json<Value> {
    let mut described = summary(volume);
    described["token"] = json!(volume.token());
    described["domain"] = json!(domain(headers));
    Json(described)
}
