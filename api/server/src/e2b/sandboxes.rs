//! Creates, pauses, resumes, forks and removes sandboxes.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};

use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::extract::{
    ApiKey, IdempotentBody, JsonBody, OwnedSandbox, OwnedSandboxOrLost, size_request,
};
use super::listing::{self, connection_info, template_name};
use super::network::{self, Network};
use super::volumes::VolumeMount;
use crate::Code;
use crate::core::{OnTimeout, RestoreScope, ResumeOptions, SandboxSpec, VmSize};
use crate::http::extract::ServerState;
use crate::problem::check_range;

const MAX_FORKS: u32 = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    /// Ignored: every sandbox has tokens, and the clients send them whatever they asked for.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    /// The client acts on this: it runs the template's `mcp-gateway`, and fails if there is none.
    #[serde(rename = "mcp")]
    _mcp: Option<serde::de::IgnoredAny>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    volume_mounts: Option<Vec<VolumeMount>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
    /// Either value holds, since a guest that doesn't answer is never paused.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Retention {
    paused_retention_seconds: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    timeout: Option<u32>,
    count: Option<u32>,
}

pub async fn create(
    server: ServerState,
    ApiKey(key): ApiKey,
    headers: HeaderMap,
    IdempotentBody(new, attempt): IdempotentBody<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let template = template_name(&server, &key, &new.template);
    let network = new.network.unwrap_or_default();
    let spec = SandboxSpec {
        template: Some(template.into()),
        size: size_request(new.cpu_count, new.memory_mb),
        has_public_ports: network
            .allow_public_traffic
            .unwrap_or(key.profile.settings.public_ports),
        host_mask: network.host_mask()?,
        metadata: new.metadata.unwrap_or_default(),
        env: new.env_vars.unwrap_or_default(),
        egress: network.egress(new.allow_internet_access)?,
        mounts: Vec::from_iter(new.volume_mounts.into_iter().flatten().map(Into::into)),
        timeout: new.timeout.map(seconds),
        on_timeout: match new.auto_pause {
            Some(true) => OnTimeout::Pause,
            _ => OnTimeout::Remove,
        },
        restore_scope_after_timeout: restore_scope(new.auto_pause_memory),
        auto_resume: new.auto_resume.is_some_and(|setting| setting.enabled),
        retention: new.paused_retention_seconds.map(Duration::from_secs),
        ..SandboxSpec::default()
    };
    let entry = attempt.create_sandbox(&server, &key, spec).await?;
    Ok((
        StatusCode::CREATED,
        Json(connection_info(&entry.record(), &headers)),
    ))
}

pub async fn describe(OwnedSandbox(_, entry): OwnedSandbox, headers: HeaderMap) -> Json<Value> {
    let record = entry.record();
    let mut detail = listing::summary(&record);
    detail["envdAccessToken"] = json!(record.tokens.everything);
    detail["domain"] = json!(listing::domain(&headers));
    detail["allowInternetAccess"] =
        json!(record.egress.allow.as_ref().map(|rules| !rules.is_empty()));
    detail["network"] = network::describe(&record);
    detail["lifecycle"] = json!({
        "autoResume": record.lifetime.auto_resume,
        "onTimeout": match record.lifetime.on_timeout {
            OnTimeout::Pause => "pause",
            OnTimeout::Remove => "kill",
        },
    });
    Json(detail)
}

/// Also removes a lost sandbox, which may still hold data.
pub async fn kill(OwnedSandboxOrLost(server, entry): OwnedSandboxOrLost) -> Result<StatusCode> {
    server.sandboxes.remove(&entry).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resumes a paused sandbox. A running sandbox's timeout may grow, but never shrinks.
pub async fn connect(
    OwnedSandbox(server, entry): OwnedSandbox,
    headers: HeaderMap,
    JsonBody(connect): JsonBody<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    check_size(
        entry.read(|record| record.size),
        connect.cpu_count,
        connect.memory_mb,
    )?;
    let timeout =
        Duration::from_millis(entry.key.profile.timeout_ms(connect.timeout.map(seconds))?);

    let options = ResumeOptions {
        timeout: Some(timeout),
        restore_scope: restore_scope(connect.memory),
        rolls_back: false,
    };
    let status = if server.sandboxes.resume(&entry, options).await? {
        StatusCode::CREATED
    } else {
        server.sandboxes.extend_timeout(&entry, timeout).await?;
        StatusCode::OK
    };
    Ok((status, Json(connection_info(&entry.record(), &headers))))
}

pub async fn set_timeout(
    OwnedSandbox(server, entry): OwnedSandbox,
    JsonBody(Timeout { timeout }): JsonBody<Timeout>,
) -> Result<StatusCode> {
    server
        .sandboxes
        .set_timeout(&entry, seconds(timeout))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_retention(
    OwnedSandbox(server, entry): OwnedSandbox,
    JsonBody(retention): JsonBody<Retention>,
) -> Result<StatusCode> {
    server
        .sandboxes
        .set_retention(
            &entry,
            retention.paused_retention_seconds.map(Duration::from_secs),
        )
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    OwnedSandbox(server, entry): OwnedSandbox,
    JsonBody(pause): JsonBody<Pause>,
) -> Result<StatusCode> {
    if server
        .sandboxes
        .pause(&entry, restore_scope(pause.memory))
        .await?
    {
        Ok(StatusCode::NO_CONTENT)
    } else {
        Err(E2bError::new(
            Code::Conflict,
            "the sandbox is paused already",
        ))
    }
}

pub async fn fork(
    OwnedSandbox(server, entry): OwnedSandbox,
    headers: HeaderMap,
    IdempotentBody(fork, attempt): IdempotentBody<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let count = check_range("the count", fork.count.unwrap_or(1), 1..=MAX_FORKS)?;
    let children = attempt
        .fork(&server, entry, count, fork.timeout.map(seconds))
        .await?;
    let results = children.into_iter().map(|child| match child {
        Ok(child) => json!({"sandbox": connection_info(&child.record(), &headers)}),
        Err(problem) => json!({"error": {"code": 404, "message": problem.detail}}),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}

/// E2B's `memory: false` asks for only the files.
pub fn restore_scope(memory: Option<bool>) -> RestoreScope {
    RestoreScope::files_if(memory == Some(false))
}

fn check_size(size: VmSize, cpus: Option<u8>, memory_mb: Option<u32>) -> Result<()> {
    let actual_cpus = size.cpus;
    let actual_mb = size.memory >> 20;
    if size_request(cpus, memory_mb).applied_to(size) != size {
        return Err(E2bError::unsupported(format_args!(
            "resizing a sandbox, which has cpuCount {actual_cpus} and memoryMB {actual_mb}"
        )));
    }
    Ok(())
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
