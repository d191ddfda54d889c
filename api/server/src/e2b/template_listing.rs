//! Lists and describes a key's own templates and their builds.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::extract::{ApiKey, Query};
use super::listing::{Order, PROTOCOL_VERSION, page};
use crate::Code;
use crate::core::{
    Build, BuildState, DEFAULT_TAG, Key, MaxSize, Server, TemplateRecord, VmSize, age_cursor,
    template_id,
};
use crate::http::extract::ServerState;

/// Stands for the build of a template that has none yet.
const NIL_UUID: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TemplateFilter {
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildFilter {
    statuses: Option<String>,
    tags: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

/// A template that is stored, or whose first build is under way.
struct Summary {
    id: String,
    name: String,
    record: Option<Arc<TemplateRecord>>,
    /// The builds that are stored, under way or remembered as failed, oldest first. There is at least one.
    builds: Vec<BuildSummary>,
}

struct BuildSummary {
    id: String,
    status: BuildStatus,
    /// The tags that it has if it is ready, or else those that it was to get.
    tags: Vec<String>,
    size: VmSize,
    max_size: MaxSize,
    created_at: Timestamp,
    finished_at: Option<Timestamp>,
}

impl From<&BuildState> for BuildStatus {
    fn from(state: &BuildState) -> Self {
        match state {
            BuildState::Created => Self::Waiting,
            BuildState::Queued | BuildState::Running => Self::Building,
            BuildState::Succeeded => Self::Ready,
            BuildState::Failed(_) | BuildState::Cancelled => Self::Error,
        }
    }
}

pub async fn list(
    server: ServerState,
    ApiKey(key): ApiKey,
    Query(filter): Query<TemplateFilter>,
) -> Result<Response> {
    let with_cursors = summaries(&server, &key, |_, _| true)
        .map(|summary| (age_cursor(summary.created_at(), &summary.id), summary));
    page(
        with_cursors,
        Order::Desc,
        filter.limit,
        filter.next_token,
        |summary| summary.describe(&server),
    )
}

pub async fn describe(
    server: ServerState,
    ApiKey(key): ApiKey,
    Path(id_or_name): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(find(&server, &key, &id_or_name)?.describe(&server)))
}

pub async fn list_builds(
    server: ServerState,
    ApiKey(key): ApiKey,
    Path(id_or_name): Path<String>,
    Query(filter): Query<BuildFilter>,
) -> Result<Response> {
    let statuses = items(&filter.statuses)
        .map(|name| serde_json::from_value(name.into()).map_err(E2bError::invalid))
        .collect::<Result<Vec<BuildStatus>>>()?;
    let tags = Vec::from_iter(items(&filter.tags));
    let matches_filter = |build: &BuildSummary| {
        (statuses.is_empty() || statuses.contains(&build.status))
            && (tags.is_empty() || tags.iter().any(|tag| build.has_tag(tag)))
    };
    let builds = find(&server, &key, &id_or_name)?.builds;
    let with_cursors = builds
        .into_iter()
        .filter(matches_filter)
        .map(|build| (age_cursor(build.created_at, &build.id), build));
    page(
        with_cursors,
        Order::Desc,
        filter.limit,
        filter.next_token,
        BuildSummary::describe,
    )
}

/// The items of a comma-separated list.
fn items(list: &Option<String>) -> impl Iterator<Item = &str> {
    list.iter()
        .flat_map(|text| text.split(','))
        .filter(|item| !item.is_empty())
}

fn find(server: &Server, key: &Key, id_or_name: &str) -> Result<Summary> {
    summaries(server, key, |id, name| [id, name].contains(&id_or_name))
        .max_by_key(|summary| summary.name == id_or_name)
        .ok_or_else(|| {
            let message = format!("this key has built no template {id_or_name:?}");
            E2bError::new(Code::NotFound, message)
        })
}

/// `is_wanted` is given each template's id and name.
fn summaries(
    server: &Server,
    key: &Key,
    is_wanted: impl Fn(&str, &str) -> bool,
) -> impl Iterator<Item = Summary> {
    // The states are read before the records, since a build is stored before it is ready.
    let mut remembered: BTreeMap<String, Vec<BuildSummary>> = BTreeMap::new();
    let mut records = BTreeMap::new();
    for build in server.builds.list(key) {
        if build.template.is_owned() {
            let name = &build.template.name;
            let summary = BuildSummary::from(&*build);
            if [BuildStatus::Waiting, BuildStatus::Building].contains(&summary.status) {
                records.insert(name.clone(), None);
            }
            remembered.entry(name.clone()).or_default().push(summary);
        }
    }
    for record in server.templates.owned.list(key) {
        records.insert(record.name.clone(), Some(record));
    }
    records.into_iter().filter_map(move |(name, record)| {
        let id = template_id(key, &name);
        is_wanted(&id, &name).then(|| Summary {
            builds: merge(
                record.as_deref(),
                remembered.remove(&name).unwrap_or_default(),
            ),
            id,
            name,
            record,
        })
    })
}

/// Leaves out the builds that succeeded and have since been deleted.
fn merge(record: Option<&TemplateRecord>, remembered: Vec<BuildSummary>) -> Vec<BuildSummary> {
    let mut by_id = BTreeMap::new();
    for (tag, build) in record.into_iter().flat_map(|record| &record.tags) {
        let stored = by_id.entry(build.id.clone()).or_insert(BuildSummary {
            id: build.id.clone(),
            status: BuildStatus::Ready,
            tags: Vec::new(),
            size: build.size,
            max_size: build.max_size,
            created_at: build.created_at,
            finished_at: Some(build.created_at),
        });
        stored.tags.push(tag.clone());
    }
    for build in remembered {
        if let Some(stored) = by_id.get_mut(&build.id) {
            stored.created_at = build.created_at;
        } else if build.status != BuildStatus::Ready {
            by_id.insert(build.id.clone(), build);
        }
    }
    let mut builds = Vec::from_iter(by_id.into_values());
    builds.sort_by_key(|build| build.created_at);
    builds
}

impl Summary {
    fn created_at(&self) -> Timestamp {
        let stored = self.record.as_ref().and_then(|record| record.created_at);
        stored.unwrap_or(self.builds[0].created_at)
    }

    /// With the fields of both a list's item and a single template.
    fn describe(&self, server: &Server) -> Value {
        let newest_first = || self.builds.iter().rev();
        let newest = &self.builds[self.builds.len() - 1];
        let default = newest_first().find(|build| build.has_tag(DEFAULT_TAG));
        let ready = default.or(newest_first().find(|build| build.is_ready()));
        let latest_default =
            newest_first().find(|build| build.tags.iter().any(|tag| tag == DEFAULT_TAG));
        let finished_at = newest_first().filter_map(|build| build.finished_at).max();
        let usage = server.templates.owned.usage(&self.id);
        let mut described = json!({
            "templateID": self.id,
            "buildID": ready.map_or(NIL_UUID, |build| &build.id),
            "names": [self.name],
            "aliases": [self.name],
            "public": false,
            "isDefault": false,
            "buildStatus": latest_default.unwrap_or(newest).status,
            "buildCount": self.record.as_ref().map_or(0, |record| record.build_count()),
            "spawnCount": usage.sandboxes,
            "lastSpawnedAt": usage.last_used,
            "createdBy": null,
            "createdAt": self.created_at(),
            "updatedAt": finished_at.unwrap_or(newest.created_at),
        });
        ready.unwrap_or(newest).add_size(&mut described);
        if let Some(default) = default {
            described["defaultBuild"] = default.describe();
        }
        described
    }
}

impl From<&Build> for BuildSummary {
    fn from(build: &Build) -> Self {
        Self {
            id: build.id.clone(),
            status: BuildStatus::from(&build.state()),
            tags: build.tags.clone(),
            size: build.template.size(),
            max_size: build.template.max_size(),
            created_at: build.created_at,
            finished_at: None,
        }
    }
}

impl BuildSummary {
    fn is_ready(&self) -> bool {
        self.status == BuildStatus::Ready
    }

    fn current_tags(&self) -> &[String] {
        if self.is_ready() { &self.tags } else { &[] }
    }

    fn has_tag(&self, wanted: &str) -> bool {
        self.current_tags().iter().any(|tag| tag == wanted)
    }

    fn describe(&self) -> Value {
        let mut described = json!({
            "buildID": self.id,
            "status": self.status,
            "tags": self.current_tags(),
            "createdAt": self.created_at,
            "updatedAt": self.finished_at.unwrap_or(self.created_at),
        });
        if let Some(time) = self.finished_at {
            described["finishedAt"] = json!(time);
        }
        self.add_size(&mut described);
        described
    }

    fn add_size(&self, described: &mut Value) {
        described["cpuCount"] = json!(self.size.cpus);
        described["memoryMB"] = json!(self.size.memory >> 20);
        described["diskSizeMB"] = json!(self.size.disk >> 20);
        described["envdVersion"] = json!(PROTOCOL_VERSION);
        if let Some(cpus) = self.max_size.cpus {
            described["maxCpuCount"] = json!(cpus);
        }
        if let Some(bytes) = self.max_size.memory {
            described["maxMemoryMB"] = json!(bytes >> 20);
        }
    }
}
