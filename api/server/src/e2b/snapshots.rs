//! Snapshots, which E2B treats as templates.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::listing::{Order, page, place};
use super::refusal::Result;
use super::request::{Creation, Holder, Owned, Query};
use super::sandboxes::kept;
use crate::{Server, Snapshot};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Create {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub async fn create(
    Owned(server, entry): Owned,
    Creation(new, claim): Creation<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let (maker, key) = (server.clone(), entry.key.clone());
    let create = async move {
        Ok(vec![
            maker
                .snapshot(&entry, new.name, kept(new.memory))
                .await?
                .id
                .clone(),
        ])
    };
    let snapshot = server.find_snapshot(&key, &claim.once(create).await?.concat())?;
    Ok((StatusCode::CREATED, Json(describe(&snapshot))))
}

pub async fn list(
    State(server): State<Arc<Server>>,
    Holder(key): Holder,
    Query(filter): Query<Filter>,
) -> Result<Response> {
    let snapshots = server.snapshots(&key).into_iter().filter(|it| {
        filter.sandbox.as_ref().is_none_or(|id| *id == it.sandbox)
            && (filter.name.is_none() || filter.name == it.name)
    });
    let placed = snapshots.map(|it| (place(it.created_at, &it.id), it));
    page(placed, Order::Desc, filter.limit, filter.next_token, |it| {
        describe(it)
    })
}

pub async fn remove(
    State(server): State<Arc<Server>>,
    Holder(key): Holder,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    let snapshot = server.find_snapshot(&key, &id)?;
    server.remove_snapshot(&snapshot).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe(snapshot: &Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": snapshot.name.as_slice()})
}
