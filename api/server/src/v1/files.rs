//! Files, folders and watches.

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::StreamExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use spacelet_vmm::{self as vmm, Async, FileWriter, Files};
use utoipa::{IntoParams, ToSchema};

use super::events::Line;
use super::extract::{JsonBody, PathId, QueryParams, RunningSandbox};
use super::listing_cache::{Listing, ListingCache, NextPage};
use super::paging::{Page, Paging};
use super::streams::{self, FollowParams};
use crate::Result;
use crate::core::Lease;
use crate::http::extract::incomplete_body;
use crate::http::streaming::file_body;
use crate::secret::hex;

/// Any bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[expect(dead_code, reason = "only its schema is used")] Vec<u8>);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PathParams {
    /// A relative one starts at the account's home.
    pub path: String,
    /// The account whose rights apply. The default is `user`.
    pub user: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveRequest {
    from: String,
    to: String,
    user: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WatchRequest {
    path: String,
    /// Also watches all the folders below.
    #[serde(default)]
    recursive: bool,
    user: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Watch {
    id: u64,
}

#[derive(Serialize, ToSchema)]
pub struct FileInfo {
    path: String,
    kind: FileKind,
    /// Where a link points.
    target: Option<String>,
    size: u64,
    /// The permission bits.
    mode: u32,
    owner: String,
    group: String,
    #[schema(value_type = String, format = DateTime)]
    modified_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Folder,
    Link,
    Other,
}

fn describe(info: vmm::FileInfo) -> FileInfo {
    let (kind, target) = match info.kind {
        vmm::FileKind::File => (FileKind::File, None),
        vmm::FileKind::Folder => (FileKind::Folder, None),
        vmm::FileKind::Link(target) => (FileKind::Link, Some(target.to_string_lossy().into())),
        _ => (FileKind::Other, None),
    };
    FileInfo {
        path: info.path.to_string_lossy().into(),
        kind,
        target,
        size: info.size,
        mode: info.mode,
        owner: info.owner,
        group: info.group,
        modified_at: info.modified.try_into().unwrap_or_default(),
    }
}

pub fn files(lease: &Lease, user: Option<String>) -> Files<Async> {
    match user {
        Some(user) => lease.files().user(user),
        None => lease.files(),
    }
}

/// Writes a request's body to the guest, and finishes the write.
pub async fn write_body(mut writer: FileWriter<Async>, body: Body) -> Result<vmm::FileInfo> {
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        writer.append(&chunk.map_err(incomplete_body)?).await?;
    }
    Ok(writer.finish().await?)
}

/// Read a file of any size
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files", tag = "files", params(PathParams),
    responses((status = 200, description = "Its bytes.", body = Binary, content_type = "application/octet-stream")))]
pub async fn read_file(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
) -> Result<Response> {
    let reader = files(&lease, params.user).open(params.path).await?;

    Ok((
        [(header::CONTENT_TYPE, "application/octet-stream")],
        file_body(reader, lease),
    )
        .into_response())
}

/// Write a file of any size, whole or not at all
///
/// Its parent folders are made.
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/files", tag = "files", params(PathParams),
    request_body(content = Option<Binary>, content_type = "application/octet-stream"),
    responses((status = 200, description = "The file.", body = FileInfo)))]
pub async fn write_file(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
    body: Body,
) -> Result<Json<FileInfo>> {
    let writer = files(&lease, params.user).create(params.path).await?;
    Ok(Json(describe(write_body(writer, body).await?)))
}

/// Remove a file, a link, or a folder with all that it holds
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/files", tag = "files", params(PathParams),
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_file(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
) -> Result<StatusCode> {
    files(&lease, params.user).remove(params.path).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe what is at a path, without following a link there
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/info", tag = "files", params(PathParams),
    responses((status = 200, description = "Its particulars.", body = FileInfo)))]
pub async fn get_file_info(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
) -> Result<Json<FileInfo>> {
    Ok(Json(describe(
        files(&lease, params.user).stat(params.path).await?,
    )))
}

/// Move a file or a folder
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/files/move", tag = "files", request_body = MoveRequest,
    responses((status = 204, description = "It is moved.")))]
pub async fn move_file(
    RunningSandbox(lease): RunningSandbox,
    JsonBody(request): JsonBody<MoveRequest>,
) -> Result<StatusCode> {
    files(&lease, request.user)
        .rename(request.from, request.to)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a folder, by name
///
/// A page that is asked for within a minute of the one before it shows the folder as that one did.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/folders", tag = "files", params(PathParams, Paging),
    responses((status = 200, description = "A page of its entries.", body = Page<FileInfo>)))]
pub async fn list_folder(
    Extension(cache): Extension<ListingCache>,
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<FileInfo>>> {
    // In hexadecimal, since names that aren't UTF-8 could otherwise share a cursor.
    let cursor =
        |info: &vmm::FileInfo| hex(info.path.file_name().unwrap_or_default().as_encoded_bytes());
    let limit = paging.limit()?;
    let page = NextPage {
        sandbox: lease.entry.id.clone(),
        user: params.user,
        path: params.path,
        after: paging.after.unwrap_or_default(),
    };
    let mut listing = match cache.take(&page) {
        Some(listing) => listing,
        None => {
            let mut entries = files(&lease, page.user.clone()).list(&page.path).await?;
            entries.drain(..entries.partition_point(|info| cursor(info) <= page.after));
            Listing::new(entries)
        }
    };
    let count = limit.min(listing.entries.len());
    let next = (listing.entries.len() > count).then(|| cursor(&listing.entries[count - 1]));
    let items = listing.entries.drain(..count).map(describe).collect();
    if let Some(after) = next.clone() {
        cache.insert(NextPage { after, ..page }, listing);
    }
    Ok(Json(Page { items, next }))
}

/// Make a folder and its parents
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/folders", tag = "files", params(PathParams),
    responses((status = 204, description = "It is there.")))]
pub async fn make_folder(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(params): QueryParams<PathParams>,
) -> Result<StatusCode> {
    files(&lease, params.user).make_folder(params.path).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Start to watch a folder
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/watches", tag = "files", request_body = WatchRequest,
    responses((status = 201, description = "Changes are noted from now on.", body = Watch)))]
pub async fn watch_folder(
    RunningSandbox(lease): RunningSandbox,
    JsonBody(request): JsonBody<WatchRequest>,
) -> Result<(StatusCode, Json<Watch>)> {
    let (watch, _) = files(&lease, request.user)
        .watch(request.path, request.recursive)
        .await?;
    Ok((StatusCode::CREATED, Json(Watch { id: watch.id() })))
}

/// Follow a watch, until it is stopped
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/watches/{watch}/events", tag = "files", params(FollowParams),
    responses((status = 200, description = "A stream.", body = Line, content_type = "application/x-ndjson")))]
pub async fn follow_watch(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
    QueryParams(from): QueryParams<FollowParams>,
) -> Result<Response> {
    let events = lease
        .files()
        .find_watch(id)
        .await?
        .events(from.position)
        .await?;
    Ok(streams::respond(streams::follow(lease, events)))
}

/// Stop a watch
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/watches/{watch}", tag = "files",
    responses((status = 204, description = "It has ended.")))]
pub async fn stop_watch(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
) -> Result<StatusCode> {
    lease.files().find_watch(id).await?.stop().await?;
    Ok(StatusCode::NO_CONTENT)
}
