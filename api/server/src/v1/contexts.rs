//! Interpreters that keep their state between cells.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};

use serde::{Deserialize, Serialize};
use spacelet_vmm::{Cell, ContextInfo};
use utoipa::ToSchema;

use super::events::{CellException, CellOutcome, Line, MimeBundle};
use super::extract::{JsonBody, PathId, QueryParams, RunningSandbox, Seconds};
use super::paging::{Page, Paging};
use super::streams::{self, FollowParams};
use crate::language::Language;
use crate::report::Denial;
use crate::{Code, Result};

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ContextRequest {
    language: Language,
    env: BTreeMap<String, String>,
    /// The default is `user`.
    user: Option<String>,
    /// The default is that account's home.
    folder: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Context {
    id: u64,
    language: Language,
    user: String,
    folder: String,
    /// If not, it needs a restart.
    alive: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CellRequest {
    /// Up to 512 KiB.
    code: String,
    /// Variables for as long as the cell runs.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Interrupts it this long after the request.
    timeout_seconds: Option<Seconds>,
}

#[derive(Serialize, ToSchema)]
pub struct CellResult {
    id: u64,
    status: CellOutcome,
    /// Which of its interpreter's cells it was, unless it never began.
    number: Option<u64>,
    stdout: String,
    stderr: String,
    /// What it displayed, such as charts.
    displays: Vec<MimeBundle>,
    /// That of its last expression.
    value: Option<MimeBundle>,
    error: Option<CellException>,
    /// Whether any of that is incomplete.
    truncated: bool,
    denied: Vec<Denial>,
}

fn describe(info: ContextInfo) -> Context {
    Context {
        id: info.id,
        language: info.language.into(),
        user: info.user,
        folder: info.folder.to_string_lossy().into(),
        alive: info.is_alive,
    }
}

/// Start a context
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/contexts", tag = "contexts", request_body = Option<ContextRequest>,
    responses((status = 201, description = "It takes cells.", body = Context)))]
pub async fn create_context(
    RunningSandbox(lease): RunningSandbox,
    JsonBody(request): JsonBody<ContextRequest>,
) -> Result<(StatusCode, Json<Context>)> {
    let mut config = lease.context_config(request.language.into(), request.env);
    if let Some(user) = request.user {
        config = config.user(user);
    }
    if let Some(folder) = request.folder {
        config = config.folder(folder);
    }
    let id = lease.create_context(config).await?.id();
    let info = lease
        .contexts()
        .await?
        .into_iter()
        .find(|info| info.id == id)
        .ok_or_else(|| Code::Conflict.because("the context was closed at once"))?;
    Ok((StatusCode::CREATED, Json(describe(info))))
}

/// List the open contexts, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/contexts", tag = "contexts", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Context>)))]
pub async fn list_contexts(
    RunningSandbox(lease): RunningSandbox,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Context>>> {
    paging.page(
        lease
            .contexts()
            .await?
            .into_iter()
            .map(|info| (info.id, info)),
        describe,
    )
}

/// Close a context, and kill all that it started
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/contexts/{context}", tag = "contexts",
    responses((status = 204, description = "It is gone.")))]
pub async fn close_context(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
) -> Result<StatusCode> {
    lease.context(id).await?.close().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Give a context a new interpreter
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/contexts/{context}/restart", tag = "contexts",
    responses((status = 204, description = "Its state is gone.")))]
pub async fn restart_context(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
) -> Result<StatusCode> {
    lease.context(id).await?.restart().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Interrupt whichever cell is running
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/contexts/{context}/interrupt", tag = "contexts",
    responses((status = 204, description = "The context keeps its state.")))]
pub async fn interrupt_context(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
) -> Result<StatusCode> {
    lease.context(id).await?.interrupt().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Run a cell, after those that came before
///
/// It goes on if the client leaves.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/contexts/{context}/cells", tag = "contexts", request_body = CellRequest, responses(
    (status = 200, description = "The result, or on request a stream.", content(
        (CellResult = "application/json"), (Line = "application/x-ndjson"),
    )),
))]
pub async fn run_cell(
    RunningSandbox(lease): RunningSandbox,
    PathId(context): PathId<u64>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<CellRequest>,
) -> Result<Response> {
    let mut cell = Cell::new(request.code);
    for (name, value) in request.env {
        cell = cell.env(name, value);
    }
    if let Some(Seconds(timeout)) = request.timeout_seconds {
        cell = cell.timeout(timeout);
    }
    let (execution, events) = lease.context(context).await?.submit(cell).await?;
    let id = execution.id();
    if streams::is_requested(&headers) {
        return Ok(streams::respond_started(id, streams::follow(lease, events)));
    }
    let output = events.output().await?;
    let result = CellResult {
        id,
        status: output.status.into(),
        number: output.number,
        stdout: output.stdout,
        stderr: output.stderr,
        displays: output.displays.into_iter().map(Into::into).collect(),
        value: output.value.map(Into::into),
        error: output.error.map(Into::into),
        truncated: output.truncated,
        denied: Denial::list(lease.take_denials()),
    };
    Ok(Json(result).into_response())
}

/// Follow a cell, up to its end
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/cells/{cell}/events", tag = "contexts", params(FollowParams),
    responses((status = 200, description = "A stream.", body = Line, content_type = "application/x-ndjson")))]
pub async fn follow_cell(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
    QueryParams(from): QueryParams<FollowParams>,
) -> Result<Response> {
    let events = lease.execution(id).await?.events(from.position).await?;
    Ok(streams::respond(streams::follow(lease, events)))
}

/// Interrupt one cell, or cancel it if it is queued
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/cells/{cell}/interrupt", tag = "contexts",
    responses((status = 204, description = "No other cell is touched.")))]
pub async fn interrupt_cell(
    RunningSandbox(lease): RunningSandbox,
    PathId(id): PathId<u64>,
) -> Result<StatusCode> {
    lease.execution(id).await?.interrupt().await?;
    Ok(StatusCode::NO_CONTENT)
}
