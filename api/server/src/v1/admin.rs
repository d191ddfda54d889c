//! An admin's view of every key's sandboxes. It has no token, so it gives no way into a guest.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::extract::{OuterPathId, QueryParams};
use super::paging::{Page, Paging};
use super::sandboxes::{PolicyInfo, Usage};
use crate::core::{RestoreScope, SandboxEntry, SandboxQuery, SandboxState, Server};
use crate::http::extract::{Caller, ServerState};
use crate::{Problem, Result};

/// Any key's sandbox, as an admin sees it.
#[derive(Serialize, ToSchema)]
pub struct SandboxSummary {
    id: String,
    /// The id of the key that owns it.
    key: String,
    state: SandboxState,
    /// Why it is lost.
    reason: Option<String>,
    template: String,
    cpus: u8,
    memory_bytes: u64,
    disk_bytes: u64,
    metadata: BTreeMap<String, String>,
    policy: PolicyInfo,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    /// When a running one's timeout ends, or any other is removed.
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
    /// Only for a running sandbox that was asked for by its id.
    usage: Option<Usage>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Only those of the key with this id.
    key: Option<String>,
    /// Only those in this state.
    state: Option<SandboxState>,
}

/// The sandbox that the path names, if the caller is an admin.
pub struct AnySandbox(Arc<SandboxEntry>);

impl FromRequestParts<Arc<Server>> for AnySandbox {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Caller(caller) = Caller::from_request_parts(parts, server).await?;
        caller.check_admin()?;
        let OuterPathId(id) = OuterPathId::from_request_parts(parts, server).await?;
        let entry = server.sandboxes.find_any(&id)?;
        server.sandboxes.detect_loss(&entry).await;
        Ok(Self(entry))
    }
}

fn summarize(entry: Arc<SandboxEntry>) -> SandboxSummary {
    let record = entry.record();
    SandboxSummary {
        expires_at: record.expires_at(),
        policy: PolicyInfo::new(record.egress, &entry.key),
        id: record.id,
        key: record.key,
        state: record.state,
        reason: record.reason,
        template: record.template,
        cpus: record.size.cpus,
        memory_bytes: record.size.memory,
        disk_bytes: record.size.disk,
        metadata: record.metadata,
        created_at: record.created_at,
        usage: None,
    }
}

/// List every key's sandboxes, oldest first
#[utoipa::path(get, path = "/v1/admin/sandboxes", tag = "admin", params(Filter, Paging),
    responses((status = 200, description = "A page of them.", body = Page<SandboxSummary>)))]
pub async fn list_all_sandboxes(
    server: ServerState,
    Caller(caller): Caller,
    QueryParams(filter): QueryParams<Filter>,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<SandboxSummary>>> {
    caller.check_admin()?;
    let query = SandboxQuery {
        key: filter.key,
        states: filter.state.into_iter().collect(),
        after: paging.after.clone(),
        limit: paging.limit()?,
        ..SandboxQuery::default()
    };
    paging.page(server.sandboxes.select(query).await?, summarize)
}

/// Describe and measure any key's sandbox
#[utoipa::path(get, path = "/v1/admin/sandboxes/{sandbox}", tag = "admin",
    responses((status = 200, description = "The sandbox.", body = SandboxSummary)))]
pub async fn get_any_sandbox(AnySandbox(entry): AnySandbox) -> Json<SandboxSummary> {
    Json(SandboxSummary {
        usage: entry.usage().await.ok().map(Usage::from),
        ..summarize(entry)
    })
}

/// Pause any key's sandbox
///
/// Its owner can resume it.
#[utoipa::path(post, path = "/v1/admin/sandboxes/{sandbox}/pause", tag = "admin",
    responses((status = 200, description = "It is paused, or was already.", body = SandboxSummary)))]
pub async fn pause_any_sandbox(
    server: ServerState,
    AnySandbox(entry): AnySandbox,
) -> Result<Json<SandboxSummary>> {
    server
        .sandboxes
        .pause(&entry, RestoreScope::Everything)
        .await?;
    Ok(Json(summarize(entry)))
}

/// End any key's sandbox, and delete all but its snapshots
#[utoipa::path(delete, path = "/v1/admin/sandboxes/{sandbox}", tag = "admin",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_any_sandbox(
    server: ServerState,
    AnySandbox(entry): AnySandbox,
) -> Result<StatusCode> {
    server.sandboxes.remove(&entry).await?;
    Ok(StatusCode::NO_CONTENT)
}
