//! E2B's builds. A client creates one, uploads its files, starts it, and polls its status.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::build_steps::Definition;
use super::error::{E2bError, Result};
use super::extract::{ApiKey, JsonBody, Query, size_request};
use super::template_listing::BuildStatus;
use crate::config::TemplateConfig;
use crate::core::{Build, BuildSpec, BuildState, Key, LogLine, MaxSize, Server, template_id};
use crate::http::extract::{ServerState, header};
use crate::http::streaming::blocking_chunks;
use crate::{Code, Problem};

const MAX_LINES_IN_A_RESPONSE: usize = 10_000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Create {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    max_cpu_count: Option<u8>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusQuery {
    #[serde(default)]
    logs_offset: u64,
    limit: Option<usize>,
}

#[derive(Deserialize)]
pub struct UploadQuery {
    token: String,
}

pub async fn create(
    server: ServerState,
    ApiKey(key): ApiKey,
    JsonBody(new): JsonBody<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let mut parts = new.name.splitn(2, ':').map(String::from);
    let name = parts.next().unwrap_or_default();
    let mut size = size_request(new.cpu_count, new.memory_mb);
    // The file system takes a part of a disk for itself.
    let disk_for = |free_mb: u32| (u64::from(free_mb) * 11 / 10) << 20;
    size.disk = new
        .min_free_disk_mb
        .map(disk_for)
        .filter(|&bytes| bytes > TemplateConfig::default().disk.0);
    let spec = BuildSpec {
        name: name.clone(),
        tags: parts.chain(new.tags.into_iter().flatten()).collect(),
        size,
        max_size: MaxSize {
            cpus: new.max_cpu_count,
            memory: new.max_memory_mb.map(|mb| u64::from(mb) << 20),
        },
        may_be_machines: false,
    };
    let build = server.builds.create(&key, spec)?;
    let created = json!({
        "templateID": template_id(&key, &name),
        "buildID": build.id,
        "public": false,
        "names": [name],
        "aliases": [name],
        "tags": build.tags,
    });
    Ok((StatusCode::ACCEPTED, Json(created)))
}

/// Says whether an archive is here, and where to send it.
pub async fn locate_files(
    server: ServerState,
    ApiKey(key): ApiKey,
    headers: HeaderMap,
    Path((_, hash)): Path<(String, String)>,
) -> Result<(StatusCode, Json<Value>)> {
    server.templates.check_may_build(&key)?;
    let uploads = &server.builds.uploads;
    let token = uploads.token(&key, &hash)?;
    let has_tls =
        server.config.tls.is_some() || header(&headers, "x-forwarded-proto") == Some("https");
    let scheme = if has_tls { "https" } else { "http" };
    let host =
        header(&headers, "host").ok_or_else(|| E2bError::invalid("the request has no Host"))?;
    let url = format!(
        "{scheme}://{host}/template-files/{}/{hash}?token={token}",
        key.id()
    );
    Ok((
        StatusCode::CREATED,
        Json(json!({"present": uploads.keep(&key, &hash), "url": url})),
    ))
}

/// The clients send no key with this request.
pub async fn upload_files(
    server: ServerState,
    Path((key_id, hash)): Path<(String, String)>,
    Query(query): Query<UploadQuery>,
    body: Body,
) -> Result<StatusCode> {
    let key = server
        .keys
        .get(&key_id)
        .map_err(|_| Code::Unauthorized.because("the upload's address is wrong"))?;
    key.check_valid()?;
    let chunks = blocking_chunks(body);
    let received = spawn_blocking(move || {
        server
            .builds
            .uploads
            .receive(&key, &hash, &query.token, chunks)
    });
    received.await.map_err(Problem::from)??;
    Ok(StatusCode::OK)
}

pub async fn start(
    server: ServerState,
    ApiKey(key): ApiKey,
    Path((template, build)): Path<(String, String)>,
    JsonBody(definition): JsonBody<Definition>,
) -> Result<StatusCode> {
    let build = find(&server, &key, &template, &build)?;
    let recipe = definition.into_recipe(&server, &key);
    let recipe = recipe
        .map(|recipe| (recipe, ()))
        .map_err(|error| Code::Invalid.because(error.message));
    server.builds.start(&build, recipe)?;
    Ok(StatusCode::ACCEPTED)
}

pub async fn status(
    server: ServerState,
    ApiKey(key): ApiKey,
    Path((template, build_id)): Path<(String, String)>,
    Query(query): Query<StatusQuery>,
) -> Result<Json<Value>> {
    let is_stored = || {
        server
            .templates
            .owned
            .get(&key, &template)
            .is_some_and(|record| record.build(&build_id).is_some())
    };
    let (state, kept) = match find(&server, &key, &template, &build_id) {
        Ok(build) => build.read(query.logs_offset),
        Err(_) if is_stored() => (BuildState::Succeeded, Vec::new()),
        Err(error) => return Err(error),
    };
    // A client counts the lines that it has been given, so those that were dropped are made up for.
    let dropped = kept.first().into_iter().flat_map(|first| {
        (query.logs_offset + 1..first.position).map(|position| LogLine {
            position,
            time: first.time,
            text: "[this line was dropped]".into(),
        })
    });
    let limit = query
        .limit
        .unwrap_or(usize::MAX)
        .clamp(1, MAX_LINES_IN_A_RESPONSE);
    let lines = Vec::from_iter(dropped.chain(kept.iter().cloned()).take(limit));
    let entry =
        |line: &LogLine| json!({"timestamp": line.time, "message": line.text, "level": "info"});
    let mut described = json!({
        "templateID": template,
        "buildID": build_id,
        "logs": [],
        "logEntries": Vec::from_iter(lines.iter().map(entry)),
        "status": BuildStatus::from(&state),
    });
    if let Some(problem) = state.problem() {
        described["reason"] = json!({"message": problem.detail, "logEntries": []});
    }
    Ok(Json(described))
}

fn find(server: &Server, key: &Key, template: &str, build_id: &str) -> Result<Arc<Build>> {
    let build = server.builds.find(key, build_id)?;
    if template_id(key, &build.template.name) != template {
        return Err(E2bError::new(
            Code::NotFound,
            format!("the template {template:?} has no such build"),
        ));
    }
    Ok(build)
}
