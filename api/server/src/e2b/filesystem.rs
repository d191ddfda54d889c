//! The service `filesystem.Filesystem`, except for its watches.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use spacelet_vmm::FileKind;

use super::error::{E2bError, Result};
use super::extract::JsonBody;
use super::files::{MAX_DESCRIBED_BYTES, expand_home};
use super::guest::Guest;
use crate::Code;
use crate::http::streaming::text_bytes;

const MAX_ENTRIES: usize = 50_000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PathRequest {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListRequest {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn stat(guest: Guest, JsonBody(request): JsonBody<PathRequest>) -> Result<Json<Value>> {
    describe(&guest, &request.path).await
}

pub async fn make_dir(
    guest: Guest,
    JsonBody(request): JsonBody<PathRequest>,
) -> Result<Json<Value>> {
    if !guest.make_folder(&expand_home(&request.path)).await? {
        return Err(E2bError::new(
            Code::Conflict,
            format!("the folder {:?} exists already", request.path),
        ));
    }
    describe(&guest, &request.path).await
}

pub async fn rename(guest: Guest, JsonBody(paths): JsonBody<Move>) -> Result<Json<Value>> {
    let from = expand_home(&paths.source);
    let to = expand_home(&paths.destination);
    // An empty path would become the home, and escape the library's check.
    let to = match to.file_name() {
        Some(_) => guest.absolute_path(&to).await?,
        None => to,
    };
    guest
        .with_root_fallback(&from, |files, from| files.rename(from, &to))
        .await?;
    describe(&guest, &paths.destination).await
}

pub async fn remove(guest: Guest, JsonBody(request): JsonBody<PathRequest>) -> Result<Json<Value>> {
    let path = expand_home(&request.path);
    match guest
        .with_root_fallback(&path, |files, path| files.remove(path))
        .await
    {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(Json(json!({}))),
    }
}

/// Lists depth first: each folder is followed by its entries.
pub async fn list_dir(
    guest: Guest,
    JsonBody(request): JsonBody<ListRequest>,
) -> Result<Json<Value>> {
    let mut entries = Vec::new();
    let mut pending = Vec::new();
    let mut bytes = 0;
    let mut to_open = Some((expand_home(&request.path), 1));
    loop {
        if let Some((folder, depth)) = to_open.take() {
            let found = match guest
                .with_root_fallback(&folder, |files, folder| files.list(folder))
                .await
            {
                Err(error) if error.is_not_found() && depth > 1 => Vec::new(),
                found => found?,
            };
            bytes += found.iter().map(text_bytes).sum::<usize>();
            pending.extend(found.into_iter().rev().map(|info| (info, depth)));
        }
        if entries.len() + pending.len() > MAX_ENTRIES || bytes > MAX_DESCRIBED_BYTES {
            return Err(E2bError::invalid(format_args!(
                "the listing is over {MAX_ENTRIES} entries or 32 MiB; ask for less depth"
            )));
        }
        let Some((info, depth)) = pending.pop() else {
            guest.add_metadata(&mut entries).await?;
            return Ok(Json(json!({"entries": entries})));
        };
        let entry = guest.entry(&info).await?;
        bytes += entry["symlinkTarget"].as_str().map_or(0, str::len);
        entries.push(entry);
        if info.kind == FileKind::Folder && depth < request.depth {
            to_open = Some((info.path, depth + 1));
        }
    }
}

async fn describe(guest: &Guest, path: &str) -> Result<Json<Value>> {
    let info = guest.stat(&expand_home(path)).await?;
    let mut entry = guest.entry(&info).await?;
    guest.add_metadata_to_one(&mut entry).await?;
    Ok(Json(json!({"entry": entry})))
}
