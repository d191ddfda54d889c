//! Describes sandboxes, and lists them a page at a time.

use std::net::IpAddr;

use axum::Json;
use axum::http::HeaderMap;
use axum::http::uri::Authority;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::extract::{ApiKey, Query};
use crate::core::{Key, MountSource, SandboxQuery, SandboxRecord, SandboxState, Server};
use crate::http::extract::{ServerState, header};
use crate::problem::check_range;

/// The version of `envd` that is reported. The SDKs choose their calls by it.
pub const PROTOCOL_VERSION: &str = "0.6.4";
const INTERPRETER_ALIAS: &str = "code-interpreter-v1";
const INTERPRETER_TEMPLATE: &str = "data";
const MAX_PAGE_SIZE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Option<Order>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Asc,
    Desc,
}

pub async fn sandboxes(
    server: ServerState,
    ApiKey(key): ApiKey,
    Query(filter): Query<Filter>,
) -> Result<Response> {
    let state = |name| match name {
        "running" => Ok(SandboxState::Running),
        "paused" => Ok(SandboxState::Paused),
        _ => Err(E2bError::invalid(format_args!(
            "there is no state {name:?}"
        ))),
    };
    let states = filter.state.as_deref().unwrap_or("running,paused");
    let states = states.split(',').map(state).collect::<Result<_>>()?;
    // The clients encode each name and value, and then the form.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = filter.metadata.unwrap_or_default();
    let pairs: Vec<_> = form_urlencoded::parse(metadata.as_bytes())
        .map(|(name, value)| (decode(&name), decode(&value)))
        .collect();
    let template = filter
        .template
        .as_deref()
        .map(|name| template_name(&server, &key, name));
    let order = filter.order.unwrap_or(Order::Desc);
    let query = SandboxQuery {
        key: Some(key.id().into()),
        states,
        metadata: pairs,
        template: template.map(Into::into),
        created_since: filter.started_after,
        after: filter.next_token.clone(),
        is_newest_first: order == Order::Desc,
        limit: MAX_PAGE_SIZE,
    };
    page(
        server.sandboxes.select(query).await?.into_iter(),
        order,
        filter.limit,
        filter.next_token,
        |entry| entry.read(summary),
    )
}

/// The cursor of a page's last item is the token for the next page.
pub fn page<T>(
    with_cursors: impl Iterator<Item = (String, T)>,
    order: Order,
    limit: Option<usize>,
    token: Option<String>,
    describe: impl Fn(&T) -> Value,
) -> Result<Response> {
    let limit = check_range(
        "the limit",
        limit.unwrap_or(MAX_PAGE_SIZE),
        1..=MAX_PAGE_SIZE,
    )?;
    let compare = |one: &String, other: &String| match order {
        Order::Asc => one.cmp(other),
        Order::Desc => other.cmp(one),
    };
    let is_remaining = |(cursor, _): &(String, T)| {
        token
            .as_ref()
            .is_none_or(|token| compare(token, cursor).is_lt())
    };
    let mut remaining = Vec::from_iter(with_cursors.filter(is_remaining));
    remaining.sort_by(|one, other| compare(&one.0, &other.0));
    let next =
        (remaining.len() > limit).then(|| [("x-next-token", remaining[limit - 1].0.clone())]);
    let items = Vec::from_iter(remaining.iter().take(limit).map(|(_, item)| describe(item)));
    Ok((next, Json(items)).into_response())
}

/// Maps E2B's name for its interpreter to the template `data`, unless a template has that name.
pub fn template_name<'a>(server: &Server, key: &Key, name: &'a str) -> &'a str {
    match name {
        INTERPRETER_ALIAS if server.templates.find(key, name).is_none() => INTERPRETER_TEMPLATE,
        _ => name,
    }
}

pub fn summary(record: &SandboxRecord) -> Value {
    let is_paused = record.state == SandboxState::Paused;
    let volume_mounts = record
        .mounts
        .iter()
        .filter_map(|mount| match &mount.source {
            MountSource::Volume(name) => Some(json!({"name": name, "path": mount.path})),
            MountSource::ClientFolder(_) => None,
        });
    json!({
        "sandboxID": record.id,
        "templateID": record.template,
        "clientID": "spacelet",
        "envdVersion": PROTOCOL_VERSION,
        "state": record.state.name(),
        "metadata": record.metadata,
        "volumeMounts": Vec::from_iter(volume_mounts),
        "cpuCount": record.size.cpus,
        "memoryMB": record.size.memory >> 20,
        "diskSizeMB": record.size.disk >> 20,
        "startedAt": record.created_at,
        "endAt": if is_paused { record.state_since } else { record.deadline },
        "pausedRetentionSeconds": record.lifetime.retention_ms.map(|millis| millis / 1000),
        "expiresAt": record.expires_at().filter(|_| is_paused),
    })
}

/// The summary, with the tokens and the domain that a client needs to reach the sandbox.
pub fn connection_info(record: &SandboxRecord, headers: &HeaderMap) -> Value {
    let mut described = summary(record);
    described["envdAccessToken"] = json!(record.tokens.everything);
    described["trafficAccessToken"] = json!(record.tokens.contexts);
    described["domain"] = json!(domain(headers));
    described
}

/// What follows `PORT-ID.` in a sandbox's host. Without it the clients would use E2B's own.
pub fn domain(headers: &HeaderMap) -> String {
    let Some(host) = header(headers, "host").and_then(|host| host.parse::<Authority>().ok()) else {
        return "localhost".into();
    };
    let name = host.host();
    let port = host.port().map(|port| format!(":{port}"));
    let name = match name.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) if address.is_loopback() => "localhost",
        _ => name.strip_prefix("api.").unwrap_or(name),
    };
    format!("{name}{}", port.unwrap_or_default())
}
