//! A key's volumes, and their files.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::extract::{JsonBody, OwnedVolume, QueryParams};
use super::files::{Binary, FileKind};
use super::paging::{Page, Paging};
use crate::Result;
use crate::confined::EntryInfo;
use crate::core::{self, WriteOptions};
use crate::http::extract::{Caller, ServerState};
use crate::http::streaming::{blocking_chunks, host_file_body};
use crate::secret::hex;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeRequest {
    /// Letters, digits, `-`, `_` and `.`, but no `.` at the start.
    #[schema(min_length = 1, max_length = 128)]
    name: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub name: String,
    /// The id that E2B's calls use.
    pub id: String,
    /// What counts against the key's quota. In a list, it may include files that were deleted lately.
    pub stored_bytes: u64,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct VolumePath {
    /// It starts at the top of the volume, with or without a slash.
    path: String,
}

#[derive(Serialize, ToSchema)]
pub struct VolumeFileInfo {
    path: String,
    kind: FileKind,
    /// Where a link points.
    target: Option<String>,
    size: u64,
    /// The permission bits.
    mode: u32,
    #[schema(value_type = String, format = DateTime)]
    modified_at: Timestamp,
}

fn describe(volume: Arc<core::Volume>) -> Volume {
    Volume {
        name: volume.record.name.clone(),
        id: volume.record.id.clone(),
        stored_bytes: volume.stored_bytes(),
        created_at: volume.record.created_at,
    }
}

fn describe_file(info: EntryInfo) -> VolumeFileInfo {
    let metadata = info.metadata;
    VolumeFileInfo {
        path: format!("/{}", info.path.as_path().display()),
        kind: match metadata.file_type() {
            kind if kind.is_file() => FileKind::File,
            kind if kind.is_dir() => FileKind::Folder,
            kind if kind.is_symlink() => FileKind::Link,
            _ => FileKind::Other,
        },
        target: info.target.map(|target| target.to_string_lossy().into()),
        size: metadata.size(),
        mode: metadata.mode() & 0o7777,
        modified_at: Timestamp::new(metadata.mtime(), metadata.mtime_nsec() as i32)
            .unwrap_or_default(),
    }
}

/// Create an empty volume
#[utoipa::path(post, path = "/v1/volumes", tag = "volumes", request_body = VolumeRequest,
    responses((status = 201, description = "The volume.", body = Volume)))]
pub async fn create_volume(
    server: ServerState,
    Caller(key): Caller,
    JsonBody(request): JsonBody<VolumeRequest>,
) -> Result<(StatusCode, Json<Volume>)> {
    let volume = server.volumes().create(&key, request.name).await?;
    Ok((StatusCode::CREATED, Json(describe(volume))))
}

/// List the key's volumes, by name
#[utoipa::path(get, path = "/v1/volumes", tag = "volumes", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Volume>)))]
pub async fn list_volumes(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Volume>>> {
    let volumes = server.volumes().list(&key);
    let sizes = server.volumes().stored_sizes(&volumes).await?;
    let named = volumes
        .into_iter()
        .zip(sizes)
        .map(|sized| (sized.0.record.name.clone(), sized));
    paging.page(named, |(volume, stored_bytes)| Volume {
        stored_bytes,
        ..describe(volume)
    })
}

/// Measure and describe a volume
#[utoipa::path(get, path = "/v1/volumes/{volume}", tag = "volumes",
    responses((status = 200, description = "The volume.", body = Volume)))]
pub async fn get_volume(OwnedVolume(volume): OwnedVolume) -> Result<Json<Volume>> {
    volume.clone().measure().await?;
    Ok(Json(describe(volume)))
}

/// Delete a volume with its files
///
/// It is refused while a sandbox or a snapshot has the volume mounted.
#[utoipa::path(delete, path = "/v1/volumes/{volume}", tag = "volumes",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_volume(
    server: ServerState,
    Caller(key): Caller,
    OwnedVolume(volume): OwnedVolume,
) -> Result<StatusCode> {
    server.remove_volume(&key, volume).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read a volume's file
#[utoipa::path(get, path = "/v1/volumes/{volume}/files", tag = "volumes", params(VolumePath),
    responses((status = 200, description = "Its bytes.", body = Binary, content_type = "application/octet-stream")))]
pub async fn read_volume_file(
    server: ServerState,
    OwnedVolume(volume): OwnedVolume,
    QueryParams(VolumePath { path }): QueryParams<VolumePath>,
) -> Result<Response> {
    let opening = server.volumes().at_path(volume, path, |files| files.open());
    let body = host_file_body(opening.await?);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

/// Write a volume's file, whole or not at all
///
/// Its parent folders are made. A link at the path is replaced.
#[utoipa::path(put, path = "/v1/volumes/{volume}/files", tag = "volumes", params(VolumePath),
    request_body(content = Option<Binary>, content_type = "application/octet-stream"),
    responses((status = 200, description = "The file.", body = VolumeFileInfo)))]
pub async fn write_volume_file(
    server: ServerState,
    OwnedVolume(volume): OwnedVolume,
    QueryParams(VolumePath { path }): QueryParams<VolumePath>,
    body: Body,
) -> Result<Json<VolumeFileInfo>> {
    let chunks = blocking_chunks(body);
    let options = WriteOptions {
        mode: None,
        replaces: true,
    };
    let writing = server
        .volumes()
        .at_path(volume, path, move |files| files.write(chunks, options));
    Ok(Json(describe_file(writing.await?)))
}

/// Remove a volume's file, link, or folder with all that it holds
#[utoipa::path(delete, path = "/v1/volumes/{volume}/files", tag = "volumes", params(VolumePath),
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_volume_file(
    server: ServerState,
    OwnedVolume(volume): OwnedVolume,
    QueryParams(VolumePath { path }): QueryParams<VolumePath>,
) -> Result<StatusCode> {
    let volumes = server.volumes();
    volumes
        .at_path(volume, path, |files| files.remove())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe what is at a path in a volume, without following a link there
#[utoipa::path(get, path = "/v1/volumes/{volume}/files/info", tag = "volumes", params(VolumePath),
    responses((status = 200, description = "Its particulars.", body = VolumeFileInfo)))]
pub async fn get_volume_file_info(
    server: ServerState,
    OwnedVolume(volume): OwnedVolume,
    QueryParams(VolumePath { path }): QueryParams<VolumePath>,
) -> Result<Json<VolumeFileInfo>> {
    let volumes = server.volumes();
    let info = volumes.at_path(volume, path, |files| files.describe());
    Ok(Json(describe_file(info.await?)))
}

/// List a volume's folder, by name
#[utoipa::path(get, path = "/v1/volumes/{volume}/folders", tag = "volumes", params(VolumePath, Paging),
    responses((status = 200, description = "A page of its entries.", body = Page<VolumeFileInfo>)))]
pub async fn list_volume_folder(
    server: ServerState,
    OwnedVolume(volume): OwnedVolume,
    QueryParams(VolumePath { path }): QueryParams<VolumePath>,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<VolumeFileInfo>>> {
    // In hexadecimal, since names that aren't UTF-8 could otherwise share a cursor.
    let cursor = |name: &OsStr| hex(name.as_encoded_bytes());
    let after = paging.after.clone().unwrap_or_default();
    // The extra entry shows whether there is a next page.
    let count = paging.limit()? + 1;
    let listing = server.volumes().at_path(volume, path, move |files| {
        files.list(|name| cursor(name) > after, count)
    });
    let with_cursor = |info: EntryInfo| {
        let name = info.path.as_path().file_name().unwrap_or_default();
        (cursor(name), info)
    };
    paging.page(listing.await?.into_iter().map(with_cursor), describe_file)
}

/// Make a folder and its parents in a volume
#[utoipa::path(put, path = "/v1/volumes/{volume}/folders", tag = "volumes", params(VolumePath),
    responses((status = 204, description = "It is there.")))]
pub async fn make_volume_folder(
    server: ServerState,
    OwnedVolume(volume): OwnedVolume,
    QueryParams(VolumePath { path }): QueryParams<VolumePath>,
) -> Result<StatusCode> {
    server
        .volumes()
        .at_path(volume, path, |files| files.make_folder_and_parents())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
