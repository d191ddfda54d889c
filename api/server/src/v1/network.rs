//! A sandbox's policy, and the verdicts on its connections.

use axum::Json;
use serde::{Deserialize, Serialize};
use spacelet_vmm::proxy::{Event, EventKind};
use utoipa::ToSchema;

use super::App;
use super::input::{Object, Options, Owned};
use super::paging::{Page, Paging};
use super::sandboxes::{Sandbox, describe};
use crate::{Egress, Key, Result};

/// A policy, without its secrets' values.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct PolicyInfo {
    allow: Vec<String>,
    deny: Vec<String>,
    secrets: Vec<SecretInfo>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct SecretInfo {
    host: String,
    header: String,
}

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

impl PolicyInfo {
    pub fn new(egress: Egress, key: &Key) -> Self {
        let secrets = (egress.secrets.into_iter()).map(|it| SecretInfo {
            host: it.host,
            header: it.header,
        });
        Self {
            allow: (egress.allow).unwrap_or_else(|| key.profile.settings.allow.clone()),
            deny: egress.deny,
            secrets: secrets.collect(),
        }
    }
}

/// Replace a sandbox's policy
///
/// Open connections that the new one denies are reset.
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/policy", tag = "network", request_body = Option<Egress>,
    responses((status = 200, description = "The sandbox.", body = Sandbox)))]
pub async fn set_policy(
    server: App,
    Owned(entry): Owned,
    Object(egress): Object<Egress>,
) -> Result<Json<Sandbox>> {
    server.set_egress(&entry, egress).await?;
    Ok(Json(describe(entry)))
}

/// List a sandbox's latest 1,000 audit events, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/audit", tag = "network", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<AuditEvent>)))]
pub async fn list_audit_events(
    Owned(entry): Owned,
    Options(paging): Options<Paging>,
) -> Result<Json<Page<AuditEvent>>> {
    let show = |(number, event): (u64, Event)| AuditEvent {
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
    paging.page(entry.audit.events().into_iter().map(|it| (it.0, it)), show)
}
