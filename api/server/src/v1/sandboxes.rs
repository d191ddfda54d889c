//! Creates, lists, pauses, resumes, rolls back, forks and removes sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::extract::{IdempotencyHeader, JsonBody, OwnedSandbox, QueryParams, Seconds};
use super::mounts::{self, Mount};
use super::paging::{Page, Paging};
use crate::Result;
use crate::core::{
    Egress, Key, OnTimeout, RestoreScope, ResumeOptions, SandboxEntry, SandboxQuery, SandboxSpec,
    SandboxState, SizeRequest,
};
use crate::http::extract::{Caller, ServerState};
use crate::http::idempotency::IdempotencyCache;
use crate::problem::check_range;

const MAX_FORKS: u32 = 1024;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxRequest {
    /// A template's name, or a snapshot's id or name. The default is `base`.
    template: Option<String>,
    /// This and the next two replace the template's, within the key's limits. The first use of a size is slow.
    #[schema(minimum = 1, maximum = 8)]
    cpus: Option<u8>,
    memory_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    /// Starts the template's `ENTRYPOINT` and `CMD`, as a process with the label `entrypoint`.
    entrypoint: bool,
    /// Opens its ports to clients without its token, if the key's profile allows that.
    public_ports: bool,
    /// Boots anew on that snapshot's files, with none of its processes or memory. It works on any CPU.
    recover: bool,
    /// Your own notes, up to 64 KiB.
    metadata: BTreeMap<String, String>,
    /// Variables for every process and context.
    env: BTreeMap<String, String>,
    policy: Egress,
    /// Up to 16, counting those that come with a snapshot.
    mounts: Vec<Mount>,
    /// How long it runs, from its start and from each resume. The default is the key's.
    timeout_seconds: Option<Seconds>,
    on_timeout: OnTimeout,
    /// Pause it after this long with no request under way. Any request then resumes it.
    idle_timeout_seconds: Option<Seconds>,
    /// Have any request resume it when it is paused.
    auto_resume: bool,
    /// Remove it once it has been paused or lost this long.
    retention_seconds: Option<Seconds>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub state: SandboxState,
    /// Why it is lost.
    pub reason: Option<String>,
    /// When its last save was made. A paused one continues from that, and a lost one can go back to it.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub saved_at: Option<Timestamp>,
    /// Whether `resume` with `recover` can boot on its disk, with no rollback.
    pub recoverable: bool,
    pub template: String,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub metadata: BTreeMap<String, String>,
    pub policy: PolicyInfo,
    #[serde(default)]
    #[schema(required)]
    pub mounts: Vec<Mount>,
    /// Opens its ports without a key, and nothing else.
    pub token: String,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// When a running one's timeout ends, or any other is removed.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    pub timeout_seconds: f64,
    pub on_timeout: OnTimeout,
    pub idle_timeout_seconds: Option<f64>,
    pub auto_resume: bool,
    pub retention_seconds: Option<f64>,
}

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

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Only those in this state.
    state: Option<SandboxState>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxChange {
    /// Has its timeout end this long from now.
    timeout_seconds: Option<Seconds>,
    retention_seconds: Option<Seconds>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeRequest {
    /// The default is the timeout that it had.
    timeout_seconds: Option<Seconds>,
    /// Boots anew on its files, with none of its processes or memory. It works on any CPU.
    /// A lost one boots on its disk as it was when its guest ended.
    #[serde(default)]
    recover: bool,
    /// Takes a lost one back to its last save. All that it did after `saved_at` is discarded.
    #[serde(default)]
    rollback: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    /// The id or name of a snapshot that was taken of this sandbox. The default is the latest.
    snapshot: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    /// The default is 1.
    #[schema(minimum = 1, maximum = 1024)]
    count: Option<u32>,
    /// The default is the parent's, counted anew.
    timeout_seconds: Option<Seconds>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Forks {
    pub items: Vec<Sandbox>,
}

/// As the host measures it. Time and traffic count from the latest start or resume.
#[derive(Serialize, ToSchema)]
pub struct Usage {
    cpu_seconds: f64,
    /// The pages that it has written.
    memory_bytes: u64,
    disk_bytes: u64,
    sent_bytes: u64,
    received_bytes: u64,
}

impl From<spacelet_vmm::Usage> for Usage {
    fn from(usage: spacelet_vmm::Usage) -> Self {
        Self {
            cpu_seconds: usage.cpu_time.as_secs_f64(),
            memory_bytes: usage.memory,
            disk_bytes: usage.disk,
            sent_bytes: usage.sent,
            received_bytes: usage.received,
        }
    }
}

impl PolicyInfo {
    pub fn new(egress: Egress, key: &Key) -> Self {
        let secrets = egress.secrets.into_iter().map(|secret| SecretInfo {
            host: secret.host,
            header: secret.header,
        });
        Self {
            allow: egress
                .allow
                .unwrap_or_else(|| key.profile.settings.allow.clone()),
            deny: egress.deny,
            secrets: secrets.collect(),
        }
    }
}

pub fn describe(entry: Arc<SandboxEntry>) -> Sandbox {
    let record = entry.record();
    let seconds = |millis| millis as f64 / 1000.0;
    Sandbox {
        expires_at: record.expires_at(),
        policy: PolicyInfo::new(record.egress, &entry.key),
        mounts: mounts::describe(&record.mounts),
        id: record.id,
        state: record.state,
        reason: record.reason,
        saved_at: record.saves.saved_at,
        recoverable: match record.state {
            SandboxState::Running => false,
            SandboxState::Paused => true,
            SandboxState::Lost => record.saves.has_final_disk,
        },
        template: record.template,
        cpus: record.size.cpus,
        memory_bytes: record.size.memory,
        disk_bytes: record.size.disk,
        metadata: record.metadata,
        token: record.tokens.ports,
        created_at: record.created_at,
        timeout_seconds: seconds(record.lifetime.timeout_ms),
        on_timeout: record.lifetime.on_timeout,
        idle_timeout_seconds: record.lifetime.idle_timeout_ms.map(seconds),
        auto_resume: record.lifetime.auto_resume,
        retention_seconds: record.lifetime.retention_ms.map(seconds),
    }
}

/// Start a sandbox
#[utoipa::path(post, path = "/v1/sandboxes", tag = "sandboxes", params(IdempotencyHeader), request_body = Option<SandboxRequest>,
    responses((status = 201, description = "It is running.", body = Sandbox)))]
pub async fn create_sandbox(
    server: ServerState,
    Caller(key): Caller,
    Extension(idempotency): Extension<Arc<IdempotencyCache>>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<SandboxRequest>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    let attempt = idempotency.begin(&headers, &key, ("create", &request))?;
    let spec = SandboxSpec {
        size: SizeRequest {
            cpus: request.cpus,
            memory: request.memory_bytes,
            disk: request.disk_bytes,
        },
        starts_entrypoint: request.entrypoint,
        has_public_ports: request.public_ports,
        host_mask: None,
        template: request.template,
        restore_scope: RestoreScope::files_if(request.recover),
        metadata: request.metadata,
        env: request.env,
        egress: request.policy,
        mounts: mounts::records(request.mounts)?,
        timeout: request.timeout_seconds.map(|time| time.0),
        on_timeout: request.on_timeout,
        restore_scope_after_timeout: RestoreScope::Everything,
        idle_timeout: request.idle_timeout_seconds.map(|time| time.0),
        auto_resume: request.auto_resume,
        retention: request.retention_seconds.map(|time| time.0),
    };
    let entry = attempt.create_sandbox(&server, &key, spec).await?;
    Ok((StatusCode::CREATED, Json(describe(entry))))
}

/// List the key's sandboxes, oldest first
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes", params(Filter, Paging),
    responses((status = 200, description = "A page of them.", body = Page<Sandbox>)))]
pub async fn list_sandboxes(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(filter): QueryParams<Filter>,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Sandbox>>> {
    let query = SandboxQuery {
        key: Some(key.id().into()),
        states: filter.state.into_iter().collect(),
        after: paging.after.clone(),
        limit: paging.limit()?,
        ..SandboxQuery::default()
    };
    paging.page(server.sandboxes.select(query).await?, describe)
}

/// Describe a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes",
    responses((status = 200, description = "The sandbox.", body = Sandbox)))]
pub async fn get_sandbox(OwnedSandbox(entry): OwnedSandbox) -> Json<Sandbox> {
    Json(describe(entry))
}

/// Change how long a sandbox lasts
#[utoipa::path(patch, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", request_body = Option<SandboxChange>,
    responses((status = 200, description = "The sandbox.", body = Sandbox)))]
pub async fn update_sandbox(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
    JsonBody(change): JsonBody<SandboxChange>,
) -> Result<Json<Sandbox>> {
    let timeout = change.timeout_seconds.map(|time| time.0);
    // Checked first, so that a request that is refused changes nothing.
    entry.key.profile.timeout_ms(timeout)?;
    if let Some(Seconds(retention)) = change.retention_seconds {
        server
            .sandboxes
            .set_retention(&entry, Some(retention))
            .await?;
    }
    if let Some(timeout) = timeout {
        server.sandboxes.set_timeout(&entry, timeout).await?;
    }
    Ok(Json(describe(entry)))
}

/// End a sandbox, and delete all but its snapshots
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_sandbox(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
) -> Result<StatusCode> {
    server
        .sandboxes
        .remove(&entry)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Save a sandbox to disk, and end its VM
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/pause", tag = "sandboxes",
    responses((status = 200, description = "It is paused, or was already.", body = Sandbox)))]
pub async fn pause_sandbox(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
) -> Result<Json<Sandbox>> {
    server
        .sandboxes
        .pause(&entry, RestoreScope::Everything)
        .await?;
    Ok(Json(describe(entry)))
}

/// Continue a paused sandbox, or bring back a lost one
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/resume", tag = "sandboxes", request_body = Option<ResumeRequest>,
    responses((status = 200, description = "It is running, or was already.", body = Sandbox)))]
pub async fn resume_sandbox(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
    JsonBody(request): JsonBody<ResumeRequest>,
) -> Result<Json<Sandbox>> {
    let options = ResumeOptions {
        timeout: request.timeout_seconds.map(|time| time.0),
        restore_scope: RestoreScope::files_if(request.recover),
        rolls_back: request.rollback,
    };
    server.sandboxes.resume(&entry, options).await?;
    Ok(Json(describe(entry)))
}

/// Take a sandbox back to one of its snapshots
///
/// Its memory, processes and files become the snapshot's. It keeps its id, token and settings, and
/// the files in its mounts stay as they are. If this fails, the sandbox keeps its state.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/rollback", tag = "sandboxes", request_body = Option<RollbackRequest>,
    responses((status = 200, description = "It is running.", body = Sandbox)))]
pub async fn roll_back_sandbox(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
    JsonBody(request): JsonBody<RollbackRequest>,
) -> Result<Json<Sandbox>> {
    let snapshot = request.snapshot.as_deref();
    server.sandboxes.roll_back(&entry, snapshot).await?;
    Ok(Json(describe(entry)))
}

/// Start copies of a sandbox, with its memory, processes and files
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/fork", tag = "sandboxes", params(IdempotencyHeader), request_body = Option<ForkRequest>,
    responses((status = 201, description = "All of them are running.", body = Forks)))]
pub async fn fork_sandbox(
    server: ServerState,
    OwnedSandbox(entry): OwnedSandbox,
    Extension(idempotency): Extension<Arc<IdempotencyCache>>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ForkRequest>,
) -> Result<(StatusCode, Json<Forks>)> {
    let count = check_range("the count", request.count.unwrap_or(1), 1..=MAX_FORKS)?;
    let attempt = idempotency.begin(&headers, &entry.key, ("fork", &entry.id, &request))?;
    let children = attempt
        .fork(
            &server,
            entry,
            count,
            request.timeout_seconds.map(|time| time.0),
        )
        .await?;
    let items = children
        .into_iter()
        .map(|child| child.map(describe))
        .collect::<Result<_>>()?;
    Ok((StatusCode::CREATED, Json(Forks { items })))
}

/// Measure a running sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/usage", tag = "sandboxes",
    responses((status = 200, description = "What it takes from the host.", body = Usage)))]
pub async fn get_usage(OwnedSandbox(entry): OwnedSandbox) -> Result<Json<Usage>> {
    Ok(Json(entry.usage().await?.into()))
}
