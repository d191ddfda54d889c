//! Watching a folder, as a stream or by polling.

use std::path::{Path, PathBuf};

use axum::Json;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use spacelet_vmm::{Async, Events, FileEvent, Watch};

use super::connect::{ResponseStream, SingleMessage, StreamTiming};
use super::error::{E2bError, ErrorCode, Result};
use super::extract::JsonBody;
use super::files::{MAX_DESCRIBED_BYTES, expand_home};
use super::guest::Guest;
use super::stored::Watcher;
use crate::Code;

/// As many watches as a guest runs. A watch ends without notice when its folder is removed, so the
/// oldest stored watcher is dropped at this limit.
const MAX_WATCHERS: usize = 256;
const MAX_EVENTS: usize = 100_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NewWatch {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// Either value holds, since a guest has no network mounts.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WatcherId {
    watcher_id: String,
}

pub async fn stream(
    guest: Guest,
    timing: StreamTiming,
    SingleMessage(new): SingleMessage<NewWatch>,
) -> Result<Response> {
    let (watch, mut events, entries_folder) = begin(&guest, &new).await?;
    let (responses, response) = ResponseStream::open(timing);
    tokio::spawn(async move {
        let work = async {
            responses.send(json!({"start": {}})).await;
            while let Some(event) = events.receive().await? {
                let event = describe(&guest, entries_folder.as_deref(), event).await?;
                responses.send(json!({"filesystem": event})).await;
            }
            Ok(())
        };
        let outcome = responses.run(json!({"keepalive": {}}), work).await;
        drop(events);
        _ = watch.stop().await;
        drop(guest);
        responses.close(outcome).await;
    });
    Ok(response)
}

pub async fn create(guest: Guest, JsonBody(new): JsonBody<NewWatch>) -> Result<Json<Value>> {
    let (watch, _, entries_folder) = begin(&guest, &new).await?;
    let id = watch.id();
    let watcher = Watcher {
        position: 0,
        entries_folder,
    };
    guest
        .update_stored_data(move |data| {
            data.watchers.insert(id, watcher);
            if data.watchers.len() > MAX_WATCHERS {
                data.watchers.pop_first();
            }
        })
        .await?;
    Ok(Json(json!({"watcherId": id.to_string()})))
}

pub async fn poll(guest: Guest, JsonBody(id): JsonBody<WatcherId>) -> Result<Json<Value>> {
    let _guard = guest.lock_stored_data().await;
    let (watch, mut watcher) = find(&guest, &id.watcher_id).await?;
    let (events, position) = watch.poll(watcher.position).await?;
    let described = describe_all(&guest, watcher.entries_folder.as_deref(), events).await;
    if std::mem::replace(&mut watcher.position, position) != position {
        let id = watch.id();
        guest
            .update_stored_data(move |data| drop(data.watchers.insert(id, watcher)))
            .await?;
    }
    Ok(Json(json!({"events": described?})))
}

pub async fn remove(guest: Guest, JsonBody(id): JsonBody<WatcherId>) -> Result<Json<Value>> {
    let _guard = guest.lock_stored_data().await;
    let (watch, _) = find(&guest, &id.watcher_id).await?;
    watch.stop().await?;
    let id = watch.id();
    guest
        .update_stored_data(move |data| drop(data.watchers.remove(&id)))
        .await?;
    Ok(Json(json!({})))
}

async fn begin(
    guest: &Guest,
    new: &NewWatch,
) -> Result<(Watch<Async>, Events<FileEvent, Async>, Option<String>)> {
    let folder = expand_home(&new.path);
    let entries_folder = if new.include_entry {
        Some(guest.absolute_path(&folder).await?.to_string_lossy().into())
    } else {
        None
    };
    let (watch, events) = guest
        .with_root_fallback(&folder, |files, folder| files.watch(folder, new.recursive))
        .await?;
    Ok((watch, events, entries_folder))
}

async fn find(guest: &Guest, id: &str) -> Result<(Watch<Async>, Watcher)> {
    let stored = |number| guest.stored_data().watchers.remove_entry(&number);
    let Some((number, watcher)) = id.parse().ok().and_then(stored) else {
        return Err(E2bError::new(
            Code::NotFound,
            format!("there is no watcher {id:?}"),
        ));
    };
    Ok((guest.files().find_watch(number).await?, watcher))
}

async fn describe_all(
    guest: &Guest,
    folder: Option<&str>,
    events: Vec<FileEvent>,
) -> Result<Vec<Value>> {
    let mut described = Vec::new();
    let mut bytes = 0;
    for event in events {
        let event = describe(guest, folder, event).await?;
        bytes += event.to_string().len();
        if bytes > MAX_DESCRIBED_BYTES || described.len() == MAX_EVENTS {
            return Err(missed());
        }
        described.push(event);
    }
    Ok(described)
}

async fn describe(guest: &Guest, folder: Option<&str>, event: FileEvent) -> Result<Value> {
    let (kind, name, exists): (_, PathBuf, _) = match event {
        FileEvent::Created(name) => ("EVENT_TYPE_CREATE", name, true),
        FileEvent::Written(name) => ("EVENT_TYPE_WRITE", name, true),
        FileEvent::AttributesChanged(name) => ("EVENT_TYPE_CHMOD", name, true),
        FileEvent::Removed(name) => ("EVENT_TYPE_REMOVE", name, false),
        FileEvent::MovedAway(name) => ("EVENT_TYPE_RENAME", name, false),
        _ => return Err(missed()),
    };
    let mut entry = None;
    if let Some(folder) = folder
        && exists
        && let Ok(info) = guest.stat(&Path::new(folder).join(&name)).await
    {
        entry = Some(guest.entry(&info).await?);
    }
    Ok(json!({"name": name.to_string_lossy(), "type": kind, "entry": entry}))
}

fn missed() -> E2bError {
    E2bError::new(
        ErrorCode::EventsDropped,
        "changes came too fast, and some were missed; list the folder again",
    )
}
