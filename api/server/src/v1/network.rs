//! A sandbox's network policy, and its audit log.

use axum::Json;
use serde::Serialize;
use spacelet_vmm::proxy::{Event, EventKind};
use utoipa::ToSchema;

use super::extract::{JsonBody, OwnedSandbox, QueryParams};
use super::paging::{Page, Paging};
use super::sandboxes::{Sandbox, describe};
use crate::Result;
use crate::core::Egress;
use crate::http::extract::ServerState;

#[derive(Serialize, ToSchema)]
pub struct AuditEvent {
    /// Counts from 1, and serves as a cursor. A gap means that older events were dropped.
    number: u64,
    /// Milliseconds since the Unix epoch.
    time_ms: u64,
    connection: u64,
    /// `allow`, `request`, `deny`, `fail` or `close`.
    #[schema(value_type = String)]
    event: EventKind,
    destination: String,
    rule: Option<String>,
    address: Option<String>,
    bytes_sent: u64,
    bytes_received: u64,
    duration_ms: u64,
    reason: Option<String>,
    /// An HTTP request's method and path.
    request: Option<String>,
    /// How many denials before this one were left out, for coming too fast.
    dropped: u64,
}

/// Replace a sandbox's policy
///
/// Open connections that the new one denies are reset.
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/policy", tag = "network", request_body = Option<Egress>,
    responses((status = 200, description = "The sandbox.", body = Sandbox)))]
pub async fn set_policy(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
    JsonBody(egress): JsonBody<Egress>,
) -> Result<Json<Sandbox>> {
    server.sandboxes.set_egress(&entry, egress).await?;
    Ok(Json(describe(entry)))
}

/// List a sandbox's latest 1,000 audit events, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/audit", tag = "network", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<AuditEvent>)))]
pub async fn list_audit_events(
    OwnedSandbox(entry): OwnedSandbox,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<AuditEvent>>> {
    let describe = |(number, event): (u64, Event)| AuditEvent {
        number,
        time_ms: event.time_ms,
        connection: event.connection,
        event: event.kind,
        destination: event.destination,
        rule: event.rule,
        address: event.address.map(|address| address.to_string()),
        bytes_sent: event.bytes_sent,
        bytes_received: event.bytes_received,
        duration_ms: event.duration_ms,
        reason: event.reason,
        request: event.request,
        dropped: event.dropped.map_or(0, Into::into),
    };
    paging.page(
        entry
            .audit
            .events()
            .into_iter()
            .map(|(number, event)| (number, (number, event))),
        describe,
    )
}
