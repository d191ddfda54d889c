//! The server's templates: listing, building, sharing and removing them.

use std::collections::BTreeSet;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::build_request::BuildRequest;
use super::builds;
use super::extract::{JsonBody, PathId, QueryParams};
use super::paging::{Page, Paging};
use crate::core::{Key, OfferedTemplate, Server};
use crate::http::extract::{Caller, ServerState};
use crate::{Code, Result};

#[derive(Serialize, ToSchema)]
pub struct Template {
    name: String,
    cpus: u8,
    memory_bytes: u64,
    disk_bytes: u64,
    /// The ids of the other keys that may use it, or `*` for all. Only the first key is told.
    shared_with: Option<BTreeSet<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TemplateChange {
    /// The ids of the keys that may use it from now on, or `*` for all.
    shared_with: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub struct BuiltTemplate {
    #[serde(flatten)]
    template: Template,
    /// The last 1,000 lines of its steps and their output.
    log: Vec<String>,
}

fn describe(server: &Server, key: &Key, offered: &OfferedTemplate) -> Template {
    Template {
        name: offered.name.clone(),
        cpus: offered.size().cpus,
        memory_bytes: offered.size().memory,
        disk_bytes: offered.size().disk,
        shared_with: (key.is_first() && server.templates.can_share(offered))
            .then(|| server.templates.shared_with(&offered.name)),
    }
}

/// List the templates that the key may use
#[utoipa::path(get, path = "/v1/templates", tag = "templates", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Template>)))]
pub async fn list_templates(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Template>>> {
    let named = server
        .templates
        .list(&key)
        .await?
        .into_iter()
        .map(|offered| (offered.name.clone(), offered));
    paging.page(named, |offered| describe(&server, &key, &offered))
}

/// Share a template with other keys
///
/// They can then read all that was built into it, and into its later rebuilds.
#[utoipa::path(patch, path = "/v1/templates/{template}", tag = "templates", request_body = TemplateChange,
    responses((status = 200, description = "The template.", body = Template)))]
pub async fn share_template(
    server: ServerState,
    Caller(key): Caller,
    PathId(name): PathId<String>,
    JsonBody(change): JsonBody<TemplateChange>,
) -> Result<Json<Template>> {
    key.check_may_manage("templates")?;
    let unknown = || Code::NotFound.because(format!("the template {name:?} was not found"));
    let offered = server.templates.find(&key, &name).ok_or_else(unknown)?;
    if !server.templates.can_share(&offered) {
        return Err(Code::Conflict.because(format!(
            "{name:?} was built through E2B's API, and so can't be shared"
        )));
    }
    server
        .templates
        .share(name, change.shared_with.into_iter().collect())
        .await?;
    Ok(Json(describe(&server, &key, &offered)))
}

/// Build a template, or build it anew
///
/// It answers when the build has ended, and goes on if the client leaves.
#[utoipa::path(put, path = "/v1/templates/{template}", tag = "templates", request_body = BuildRequest,
    responses((status = 200, description = "New sandboxes start from it.", body = BuiltTemplate)))]
pub async fn build_template(
    server: ServerState,
    Caller(key): Caller,
    PathId(name): PathId<String>,
    JsonBody(request): JsonBody<BuildRequest>,
) -> Result<Json<BuiltTemplate>> {
    let build = builds::start(&server, &key, &name, request).await?;
    build.result().await?;
    Ok(Json(BuiltTemplate {
        template: describe(&server, &key, &build.template),
        log: build.read(0).1.into_iter().map(|line| line.text).collect(),
    }))
}

/// Remove a template that was built
///
/// Its sandboxes and their snapshots go on.
#[utoipa::path(delete, path = "/v1/templates/{template}", tag = "templates",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_template(
    server: ServerState,
    Caller(key): Caller,
    PathId(name): PathId<String>,
) -> Result<StatusCode> {
    server.templates.remove(&key, name).await?;
    Ok(StatusCode::NO_CONTENT)
}
