//! `/volumecontent`: a volume's files, for requests that carry its token.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequestParts, Path};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::extract::{JsonBody, Query};
use crate::confined::EntryInfo;
use crate::core::{Server, Volume, VolumeFiles, WriteOptions};
use crate::http::extract::bearer_token;
use crate::http::streaming::{blocking_chunks, host_file_body};
use crate::problem::check_range;

/// A volume stores no owners. Its files show as those of `user`, which has this user id and group id.
const OWNER_ID: u32 = 1000;

/// The volume in the request's path, if the request has its token.
pub struct OpenedVolume(Arc<Server>, Arc<Volume>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PathQuery {
    path: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListQuery {
    path: String,
    depth: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateQuery {
    path: String,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    force: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attributes {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

impl FromRequestParts<Arc<Server>> for OpenedVolume {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Path(id) = Path::<String>::from_request_parts(parts, server)
            .await
            .map_err(E2bError::invalid)?;
        let token = bearer_token(&parts.headers);
        let volume = server.volumes().find_by_token(&id, token)?;
        Ok(Self(server.clone(), volume))
    }
}

impl OpenedVolume {
    async fn at_path<T: Send + 'static>(
        self,
        path: String,
        work: impl FnOnce(VolumeFiles) -> crate::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self(server, volume) = self;
        Ok(server.volumes().at_path(volume, path, work).await?)
    }
}

pub async fn stat(volume: OpenedVolume, Query(query): Query<PathQuery>) -> Result<Json<Value>> {
    let info = volume.at_path(query.path, |files| files.describe()).await?;
    Ok(Json(describe(info)))
}

pub async fn update(
    volume: OpenedVolume,
    Query(query): Query<PathQuery>,
    JsonBody(Attributes { uid, gid, mode }): JsonBody<Attributes>,
) -> Result<Json<Value>> {
    check_attributes(uid, gid, mode)?;
    let update = move |files| set_mode_and_describe(&files, mode);
    Ok(Json(volume.at_path(query.path, update).await?))
}

pub async fn remove(volume: OpenedVolume, Query(query): Query<PathQuery>) -> Result<StatusCode> {
    volume.at_path(query.path, |files| files.remove()).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list(volume: OpenedVolume, Query(query): Query<ListQuery>) -> Result<Json<Value>> {
    let depth = check_range("the depth", query.depth.unwrap_or(1), 1..=u32::MAX)?;
    let entries = volume.at_path(query.path, move |files| files.list_tree(depth));
    Ok(Json(entries.await?.into_iter().map(describe).collect()))
}

pub async fn make_dir(
    volume: OpenedVolume,
    Query(query): Query<CreateQuery>,
) -> Result<(StatusCode, Json<Value>)> {
    check_attributes(query.uid, query.gid, query.mode)?;
    let make = move |files: VolumeFiles| {
        if query.force == Some(true) {
            files.make_folder_and_parents()?;
        } else {
            files.make_folder()?;
        }
        set_mode_and_describe(&files, query.mode)
    };
    let described = volume.at_path(query.path, make).await?;
    Ok((StatusCode::CREATED, Json(described)))
}

pub async fn download(volume: OpenedVolume, Query(query): Query<PathQuery>) -> Result<Response> {
    let body = host_file_body(volume.at_path(query.path, |files| files.open()).await?);
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

pub async fn upload(
    volume: OpenedVolume,
    Query(query): Query<CreateQuery>,
    body: Body,
) -> Result<(StatusCode, Json<Value>)> {
    check_attributes(query.uid, query.gid, query.mode)?;
    let options = WriteOptions {
        mode: query.mode,
        // The SDKs promise to overwrite a file unless they are told not to.
        replaces: query.force != Some(false),
    };
    let chunks = blocking_chunks(body);
    let info = volume.at_path(query.path, move |files| files.write(chunks, options));
    Ok((StatusCode::CREATED, Json(describe(info.await?))))
}

fn check_attributes(uid: Option<u32>, gid: Option<u32>, mode: Option<u32>) -> Result<()> {
    if [uid, gid].into_iter().flatten().any(|id| id != OWNER_ID) {
        return Err(E2bError::unsupported(format_args!(
            "a uid or gid other than {OWNER_ID} in a volume"
        )));
    }
    if mode.is_some_and(|mode| mode > 0o777) {
        return Err(E2bError::unsupported("a mode above 0o777 in a volume"));
    }
    Ok(())
}

fn set_mode_and_describe(files: &VolumeFiles, mode: Option<u32>) -> crate::Result<Value> {
    if let Some(mode) = mode {
        files.set_mode(mode)?;
    }
    files.describe().map(describe)
}

fn describe(info: EntryInfo) -> Value {
    let path = info.path.as_path();
    let metadata = info.metadata;
    // A guest can set any time, and Python's dates start at the year 1.
    let time =
        |seconds: i64, nanos| Timestamp::new(seconds.max(0), nanos as i32).unwrap_or_default();
    let mut described = json!({
        "name": path.file_name().map_or("/".into(), |name| name.to_string_lossy()),
        "path": format!("/{}", path.display()),
        "type": match metadata.file_type() {
            kind if kind.is_file() => "file",
            kind if kind.is_dir() => "directory",
            kind if kind.is_symlink() => "symlink",
            _ => "unknown",
        },
        "size": metadata.size(),
        "mode": metadata.mode() & 0o7777,
        "uid": OWNER_ID,
        "gid": OWNER_ID,
        "atime": time(metadata.atime(), metadata.atime_nsec()),
        "mtime": time(metadata.mtime(), metadata.mtime_nsec()),
        "ctime": time(metadata.ctime(), metadata.ctime_nsec()),
    });
    if let Some(target) = info.target {
        described["target"] = json!(target.to_string_lossy());
    }
    described
}
