//! A sandbox's life, from its creation to its end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::listing::{self, admission, template_name};
use super::network::{self, Network};
use super::refusal::{Code, Refusal, Result};
use super::request::{Creation, Holder, Message, Owned, OwnedOrLost};
use crate::templates::Shape;
use crate::{Kept, OnTimeout, Resumption, Server, Spec};

const MOST_FORKS: u32 = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    paused_retention_seconds: Option<u64>,
    /// Every sandbox has tokens, which the clients then send whatever they asked for.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Switch {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
    /// A guest that doesn't answer is never paused.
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
    State(server): State<Arc<Server>>,
    Holder(key): Holder,
    headers: HeaderMap,
    Creation(new, claim): Creation<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let template = template_name(&server, &key, &new.template);
    let offered = server.template(&key, template).map(|offer| offer.shape());
    if let Some(shape) = offered.or_else(|| Some(server.find_snapshot(&key, template).ok()?.shape))
    {
        check_size(shape, new.cpu_count, new.memory_mb)?;
    }
    let spec = Spec {
        template: Some(template.into()),
        metadata: new.metadata.unwrap_or_default(),
        env: new.env_vars.unwrap_or_default(),
        egress: (new.network.unwrap_or_default()).egress(new.allow_internet_access)?,
        timeout: new.timeout.map(seconds),
        on_timeout: match new.auto_pause {
            Some(true) => OnTimeout::Pause,
            _ => OnTimeout::Remove,
        },
        kept_on_timeout: kept(new.auto_pause_memory),
        auto_resume: new.auto_resume.is_some_and(|it| it.enabled),
        retention: new.paused_retention_seconds.map(Duration::from_secs),
        ..Spec::default()
    };
    let (maker, owner) = (server.clone(), key.clone());
    let create = async move { Ok(vec![maker.create(&owner, spec).await?.id.clone()]) };
    let entry = server.find(&key, &claim.once(create).await?.concat())?;
    let created = admission(&entry.record(), &headers);
    Ok((StatusCode::CREATED, Json(created)))
}

pub async fn describe(Owned(_, entry): Owned, headers: HeaderMap) -> Json<Value> {
    let record = entry.record();
    let mut detail = listing::summary(&record);
    let pauses = record.lifetime.on_timeout == OnTimeout::Pause;
    detail["envdAccessToken"] = json!(record.tokens.everything);
    detail["domain"] = json!(listing::domain(&headers));
    detail["allowInternetAccess"] = json!(record.egress.allow.as_ref().map(|it| !it.is_empty()));
    detail["network"] = network::describe(&record.egress);
    detail["lifecycle"] = json!({
        "autoResume": record.lifetime.auto_resume,
        "onTimeout": if pauses { "pause" } else { "kill" },
    });
    Json(detail)
}

/// It removes a lost one too, which may hold data.
pub async fn kill(OwnedOrLost(server, entry): OwnedOrLost) -> Result<StatusCode> {
    server.remove(&entry).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resumes a paused sandbox. A running one's timeout may grow, but never shrinks.
pub async fn connect(
    Owned(server, entry): Owned,
    headers: HeaderMap,
    Message(connect): Message<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    check_size(
        entry.read(|it| it.shape),
        connect.cpu_count,
        connect.memory_mb,
    )?;
    let timeout = Duration::from_millis(entry.key.timeout_ms(connect.timeout.map(seconds))?);
    let mut status = StatusCode::CREATED;
    let how = Resumption {
        timeout: Some(timeout),
        kept: kept(connect.memory),
        rolls_back: false,
    };
    if !server.resume(&entry, how).await? {
        status = StatusCode::OK;
        let left = entry.read(|it| it.deadline.duration_since(Timestamp::now()));
        if left.as_secs_f64() < timeout.as_secs_f64() {
            server.set_timeout(&entry, timeout).await?;
        }
    }
    Ok((status, Json(admission(&entry.record(), &headers))))
}

pub async fn set_timeout(
    Owned(server, entry): Owned,
    Message(Timeout { timeout }): Message<Timeout>,
) -> Result<StatusCode> {
    server.set_timeout(&entry, seconds(timeout)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_retention(
    Owned(server, entry): Owned,
    Message(retention): Message<Retention>,
) -> Result<StatusCode> {
    let retention = retention.paused_retention_seconds.map(Duration::from_secs);
    server.set_retention(&entry, retention).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    Owned(server, entry): Owned,
    Message(pause): Message<Pause>,
) -> Result<StatusCode> {
    match server.pause(&entry, kept(pause.memory)).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Refusal::new(
            Code::Conflict,
            "the sandbox is paused already",
        )),
    }
}

pub async fn fork(
    Owned(server, entry): Owned,
    headers: HeaderMap,
    Creation(fork, claim): Creation<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let count = fork.count.unwrap_or(1);
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(Refusal::invalid(format_args!(
            "the count must be from 1 to {MOST_FORKS}"
        )));
    }
    let (maker, key) = (server.clone(), entry.key.clone());
    let create = async move {
        let children = maker.fork(&entry, count, fork.timeout.map(seconds)).await?;
        Ok(children.iter().map(|child| child.id.clone()).collect())
    };
    let results = (claim.once(create).await?.into_iter()).map(|id| match server.find(&key, &id) {
        Ok(child) => json!({"sandbox": admission(&child.record(), &headers)}),
        Err(gone) => json!({"error": {"code": 404, "message": gone.detail}}),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}

pub fn kept(memory: Option<bool>) -> Kept {
    Kept::files_if(memory == Some(false))
}

fn check_size(shape: Shape, cpus: Option<u64>, memory_mb: Option<u64>) -> Result<()> {
    let (own_cpus, own_mb) = (u64::from(shape.cpus), shape.memory >> 20);
    match (cpus.unwrap_or(own_cpus), memory_mb.unwrap_or(own_mb)) == (own_cpus, own_mb) {
        true => Ok(()),
        false => Err(Refusal::unsupported(format_args!(
            "a size other than the template's, which has cpuCount {own_cpus} and memoryMB {own_mb}"
        ))),
    }
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
