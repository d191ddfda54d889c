//! Snapshots, which E2B treats as templates.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::Result;
use super::extract::{ApiKey, IdempotentBody, OwnedSandbox, Query};
use super::listing::{Order, page};
use super::sandboxes::restore_scope;
use crate::core::{SnapshotRecord, SnapshotSpec, age_cursor};
use crate::http::extract::ServerState;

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
    OwnedSandbox(server, entry): OwnedSandbox,
    IdempotentBody(new, attempt): IdempotentBody<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let spec = SnapshotSpec {
        name: new.name,
        restore_scope: restore_scope(new.memory),
        is_checkpoint: false,
    };
    let snapshot = attempt.take_snapshot(&server, entry, spec).await?;
    Ok((StatusCode::CREATED, Json(describe(&snapshot))))
}

pub async fn list(
    server: ServerState,
    ApiKey(key): ApiKey,
    Query(filter): Query<Filter>,
) -> Result<Response> {
    let snapshots = server.snapshots.list(&key).into_iter().filter(|snapshot| {
        filter
            .sandbox
            .as_ref()
            .is_none_or(|id| *id == snapshot.sandbox)
            && (filter.name.is_none() || filter.name == snapshot.name)
    });
    let with_cursors =
        snapshots.map(|snapshot| (age_cursor(snapshot.created_at, &snapshot.id), snapshot));
    page(
        with_cursors,
        Order::Desc,
        filter.limit,
        filter.next_token,
        |snapshot| describe(snapshot),
    )
}

fn describe(snapshot: &SnapshotRecord) -> Value {
    json!({"snapshotID": snapshot.id, "names": snapshot.name.as_slice()})
}
