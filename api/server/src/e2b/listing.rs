//! Describing sandboxes, and listing things a page at a time.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::http::uri::Authority;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::refusal::{Refusal, Result};
use super::request::{Holder, Query, header};
use crate::{Key, Record, Server};

/// The SDKs choose their calls by it.
const PROTOCOL_VERSION: &str = "0.6.4";
const INTERPRETER_ALIAS: &str = "code-interpreter-v1";
const INTERPRETER_TEMPLATE: &str = "data";
const LONGEST_PAGE: usize = 100;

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
    State(server): State<Arc<Server>>,
    Holder(key): Holder,
    Query(filter): Query<Filter>,
) -> Result<Response> {
    let states = filter.state.as_deref().unwrap_or("running,paused");
    if let Some(odd) = states
        .split(',')
        .find(|it| !["running", "paused"].contains(it))
    {
        return Err(Refusal::invalid(format_args!("there is no state {odd:?}")));
    }
    // The clients encode each name and value, and then the form.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = filter.metadata.unwrap_or_default();
    let pairs = form_urlencoded::parse(metadata.as_bytes());
    let pairs = Vec::from_iter(pairs.map(|(name, value)| (decode(&name), decode(&value))));
    let template = (filter.template.as_deref()).map(|name| template_name(&server, &key, name));
    let fits = |record: &Record| {
        states.split(',').any(|it| it == record.state.name())
            && (pairs.iter()).all(|(name, value)| record.metadata.get(name) == Some(value))
            && template.is_none_or(|name| name == record.template)
            && (filter.started_after).is_none_or(|time| record.created_at >= time)
    };
    let entries = server
        .list_current(&key)
        .await
        .into_iter()
        .filter(|it| it.read(fits));
    let placed = entries.map(|it| (place(it.read(|record| record.created_at), &it.id), it));
    let order = filter.order.unwrap_or(Order::Desc);
    page(placed, order, filter.limit, filter.next_token, |it| {
        it.read(summary)
    })
}

/// Sorts as the time does. It serves as the token of the page after.
pub fn place(time: Timestamp, id: &str) -> String {
    format!("{:020}{id}", time.as_nanosecond())
}

pub fn page<T>(
    placed: impl Iterator<Item = (String, T)>,
    order: Order,
    limit: Option<usize>,
    token: Option<String>,
    describe: impl Fn(&T) -> Value,
) -> Result<Response> {
    let limit = limit.unwrap_or(LONGEST_PAGE);
    if !(1..=LONGEST_PAGE).contains(&limit) {
        return Err(Refusal::invalid(format_args!(
            "the limit must be from 1 to {LONGEST_PAGE}"
        )));
    }
    let compare = |one: &String, other: &String| match order {
        Order::Asc => one.cmp(other),
        Order::Desc => other.cmp(one),
    };
    let is_ahead = |place: &String| token.as_ref().is_none_or(|it| compare(it, place).is_lt());
    let mut ahead = Vec::from_iter(placed.filter(|it| is_ahead(&it.0)));
    ahead.sort_by(|one, other| compare(&one.0, &other.0));
    let next = (ahead.len() > limit).then(|| [("x-next-token", ahead[limit - 1].0.clone())]);
    let items = Vec::from_iter(ahead.iter().take(limit).map(|it| describe(&it.1)));
    Ok((next, Json(items)).into_response())
}

/// Says whether a sandbox can start from a template or a snapshot of this name.
pub async fn template(
    State(server): State<Arc<Server>>,
    Holder(key): Holder,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let Path(name) = name.map_err(Refusal::invalid)?;
    let id = match server.template(&key, template_name(&server, &key, &name)) {
        Some(offer) => offer.name.clone(),
        None => server.find_snapshot(&key, &name)?.id.clone(),
    };
    Ok(Json(json!({"templateID": id, "public": false})))
}

/// The operator's own template of E2B's name comes first.
pub fn template_name<'a>(server: &Server, key: &Key, name: &'a str) -> &'a str {
    match name == INTERPRETER_ALIAS && server.template(key, name).is_none() {
        true => INTERPRETER_TEMPLATE,
        false => name,
    }
}

pub fn summary(record: &Record) -> Value {
    let is_paused = record.state == crate::State::Paused;
    json!({
        "sandboxID": record.id,
        "templateID": record.template,
        "clientID": "spacelet",
        "envdVersion": PROTOCOL_VERSION,
        "state": record.state.name(),
        "metadata": record.metadata,
        "cpuCount": record.shape.cpus,
        "memoryMB": record.shape.memory >> 20,
        "diskSizeMB": record.shape.disk >> 20,
        "startedAt": record.created_at,
        "endAt": if is_paused { record.since } else { record.deadline },
        "pausedRetentionSeconds": record.lifetime.retention_ms.map(|it| it / 1000),
        "expiresAt": record.expires_at().filter(|_| is_paused),
    })
}

/// All that a client needs to reach the sandbox.
pub fn admission(record: &Record, headers: &HeaderMap) -> Value {
    let mut described = summary(record);
    described["envdAccessToken"] = json!(record.tokens.everything);
    described["trafficAccessToken"] = json!(record.tokens.contexts);
    described["domain"] = json!(domain(headers));
    described
}

/// What follows `PORT-ID.` in a sandbox's host. Without it the clients would use E2B's own.
pub fn domain(headers: &HeaderMap) -> String {
    let Some(host) = header(headers, "host").and_then(|it| it.parse::<Authority>().ok()) else {
        return "localhost".into();
    };
    let (name, port) = (host.host(), host.port().map(|it| format!(":{it}")));
    let name = match name.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) if address.is_loopback() => "localhost",
        _ => name.strip_prefix("api.").unwrap_or(name),
    };
    format!("{name}{}", port.unwrap_or_default())
}
