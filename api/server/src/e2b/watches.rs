//! Watching a folder, as a stream or by polling.

use std::path::{Path, PathBuf};

use axum::Json;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spacelet_vmm::{Async, Events, FileEvent, Watch};

use super::connect::{Opening, Pace, Replies};
use super::files::{MOST_DESCRIBED_BYTES, from_home};
use super::guest::Guest;
use super::refusal::{Code, Refusal, Result};
use super::request::Message;

/// As many as a guest runs. A watch also ends, unheard, when its folder is removed.
const MOST_WATCHERS: usize = 256;
const MOST_EVENTS: usize = 100_000;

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

/// A watch that is polled.
#[derive(Clone, Deserialize, Serialize)]
pub struct Watcher {
    position: u64,
    /// The watched folder, if events are to describe its entries.
    described: Option<String>,
}

pub async fn stream(guest: Guest, pace: Pace, Opening(new): Opening<NewWatch>) -> Result<Response> {
    let (watch, mut events, described) = begin(&guest, &new).await?;
    let (replies, response) = Replies::open(pace);
    tokio::spawn(async move {
        let work = async {
            replies.send(json!({"start": {}})).await;
            while let Some(event) = events.receive().await? {
                let event = describe(&guest, described.as_deref(), event).await?;
                replies.send(json!({"filesystem": event})).await;
            }
            Ok(())
        };
        let outcome = replies.attend(json!({"keepalive": {}}), work).await;
        drop(events);
        _ = watch.stop().await;
        drop(guest);
        replies.close(outcome).await;
    });
    Ok(response)
}

pub async fn create(guest: Guest, Message(new): Message<NewWatch>) -> Result<Json<Value>> {
    let (watch, _, described) = begin(&guest, &new).await?;
    let (id, position) = (watch.id(), 0);
    let watcher = Watcher {
        position,
        described,
    };
    let noted = guest.note(move |notes| {
        notes.watchers.insert(id, watcher);
        if notes.watchers.len() > MOST_WATCHERS {
            notes.watchers.pop_first();
        }
    });
    noted.await?;
    Ok(Json(json!({"watcherId": id.to_string()})))
}

pub async fn poll(guest: Guest, Message(id): Message<WatcherId>) -> Result<Json<Value>> {
    let _turn = guest.turn().await;
    let (watch, mut watcher) = find(&guest, &id.watcher_id).await?;
    let (events, position) = watch.poll(watcher.position).await?;
    let described = describe_all(&guest, watcher.described.as_deref(), events).await;
    if std::mem::replace(&mut watcher.position, position) != position {
        let id = watch.id();
        (guest.note(move |notes| drop(notes.watchers.insert(id, watcher)))).await?;
    }
    Ok(Json(json!({"events": described?})))
}

pub async fn remove(guest: Guest, Message(id): Message<WatcherId>) -> Result<Json<Value>> {
    let _turn = guest.turn().await;
    let (watch, _) = find(&guest, &id.watcher_id).await?;
    watch.stop().await?;
    let id = watch.id();
    (guest.note(move |notes| drop(notes.watchers.remove(&id)))).await?;
    Ok(Json(json!({})))
}

async fn begin(
    guest: &Guest,
    new: &NewWatch,
) -> Result<(Watch<Async>, Events<FileEvent, Async>, Option<String>)> {
    let folder = from_home(&new.path);
    let described = match new.include_entry {
        true => Some(guest.in_full(&folder).await?.to_string_lossy().into()),
        false => None,
    };
    let watch = guest.on_file(&folder, |files, it| files.watch(it, new.recursive));
    let (watch, events) = watch.await?;
    Ok((watch, events, described))
}

async fn find(guest: &Guest, id: &str) -> Result<(Watch<Async>, Watcher)> {
    let known = |number| guest.notes().watchers.remove_entry(&number);
    let Some((number, watcher)) = id.parse().ok().and_then(known) else {
        let message = format!("there is no watcher {id:?}");
        return Err(Refusal::new(Code::NotFound, message));
    };
    Ok((guest.files().find_watch(number).await?, watcher))
}

async fn describe_all(
    guest: &Guest,
    folder: Option<&str>,
    events: Vec<FileEvent>,
) -> Result<Vec<Value>> {
    let (mut described, mut bytes) = (Vec::new(), 0);
    for event in events {
        let event = describe(guest, folder, event).await?;
        bytes += event.to_string().len();
        if bytes > MOST_DESCRIBED_BYTES || described.len() == MOST_EVENTS {
            return Err(missed());
        }
        described.push(event);
    }
    Ok(described)
}

async fn describe(guest: &Guest, folder: Option<&str>, event: FileEvent) -> Result<Value> {
    let (kind, name, is_there): (_, PathBuf, _) = match event {
        FileEvent::Created(name) => ("EVENT_TYPE_CREATE", name, true),
        FileEvent::Written(name) => ("EVENT_TYPE_WRITE", name, true),
        FileEvent::AttributesChanged(name) => ("EVENT_TYPE_CHMOD", name, true),
        FileEvent::Removed(name) => ("EVENT_TYPE_REMOVE", name, false),
        FileEvent::MovedAway(name) => ("EVENT_TYPE_RENAME", name, false),
        _ => return Err(missed()),
    };
    let mut entry = None;
    if let Some(folder) = folder.filter(|_| is_there)
        && let Ok(info) = guest.stat(&Path::new(folder).join(&name)).await
    {
        entry = Some(guest.entry(&info).await?);
    }
    Ok(json!({"name": name.to_string_lossy(), "type": kind, "entry": entry}))
}

fn missed() -> Refusal {
    let message = "changes came too fast, and some were missed; list the folder again";
    Refusal::new(Code::Lost, message)
}
