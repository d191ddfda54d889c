//! The service `filesystem.Filesystem`, but for its watches.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use spacelet_vmm::{FileInfo, FileKind};

use super::files::{MOST_DESCRIBED_BYTES, from_home};
use super::guest::Guest;
use super::refusal::{Code, Refusal, Result};
use super::request::Message;

const MOST_ENTRIES: usize = 50_000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Place {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listing {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn stat(guest: Guest, Message(place): Message<Place>) -> Result<Json<Value>> {
    describe(&guest, &place.path).await
}

pub async fn make_dir(guest: Guest, Message(place): Message<Place>) -> Result<Json<Value>> {
    if !guest.make_folder(&from_home(&place.path)).await? {
        let message = format!("the folder {:?} exists already", place.path);
        return Err(Refusal::new(Code::Conflict, message));
    }
    describe(&guest, &place.path).await
}

pub async fn rename(guest: Guest, Message(paths): Message<Move>) -> Result<Json<Value>> {
    let (from, to) = (from_home(&paths.source), from_home(&paths.destination));
    // An empty path would become the home, and escape the library's check.
    let to = match to.file_name() {
        Some(_) => guest.in_full(&to).await?,
        None => to,
    };
    (guest.on_file(&from, |files, from| files.rename(from, &to))).await?;
    describe(&guest, &paths.destination).await
}

pub async fn remove(guest: Guest, Message(place): Message<Place>) -> Result<Json<Value>> {
    let path = from_home(&place.path);
    match guest.on_file(&path, |files, path| files.remove(path)).await {
        Err(refusal) if refusal.code != Code::NotFound => Err(refusal),
        _ => Ok(Json(json!({}))),
    }
}

/// Each folder's entries follow it.
pub async fn list_dir(guest: Guest, Message(listing): Message<Listing>) -> Result<Json<Value>> {
    let (mut entries, mut pending, mut bytes) = (Vec::new(), Vec::new(), 0);
    let mut to_open = Some((from_home(&listing.path), 1));
    loop {
        if let Some((folder, depth)) = to_open.take() {
            let found = match guest.on_file(&folder, |files, it| files.list(it)).await {
                Err(refusal) if refusal.code == Code::NotFound && depth > 1 => Vec::new(),
                found => found?,
            };
            bytes += found.iter().map(size).sum::<usize>();
            pending.extend(found.into_iter().rev().map(|info| (info, depth)));
        }
        if entries.len() + pending.len() > MOST_ENTRIES || bytes > MOST_DESCRIBED_BYTES {
            return Err(Refusal::invalid(format_args!(
                "the listing is over {MOST_ENTRIES} entries or 32 MiB; ask for less depth"
            )));
        }
        let Some((info, depth)) = pending.pop() else {
            guest.add_metadata(&mut entries).await?;
            return Ok(Json(json!({"entries": entries})));
        };
        let entry = guest.entry(&info).await?;
        bytes += entry["symlinkTarget"].as_str().map_or(0, str::len);
        entries.push(entry);
        if info.kind == FileKind::Folder && depth < listing.depth {
            to_open = Some((info.path, depth + 1));
        }
    }
}

fn size(info: &FileInfo) -> usize {
    let target = match &info.kind {
        FileKind::Link(target) => target.as_os_str().len(),
        _ => 0,
    };
    info.path.as_os_str().len() + info.owner.len() + info.group.len() + target
}

async fn describe(guest: &Guest, path: &str) -> Result<Json<Value>> {
    let info = guest.stat(&from_home(path)).await?;
    let mut entry = [guest.entry(&info).await?];
    guest.add_metadata(&mut entry).await?;
    Ok(Json(json!({"entry": entry[0]})))
}
