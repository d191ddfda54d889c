//! Builds that run in the background.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use tokio::task::spawn_blocking;
use utoipa::ToSchema;

use super::build_request::BuildRequest;
use super::events::{Event, Line};
use super::extract::{JsonBody, PathId, QueryParams};
use super::paging::{Page, Paging};
use super::streams::{self, FollowParams};
use crate::Result;
use crate::core::{self, BuildSpec, BuildState, Key, Server, age_cursor};
use crate::http::extract::{Caller, ServerState};
use crate::sync::run_detached;

#[derive(Serialize, ToSchema)]
pub struct Build {
    id: String,
    template: String,
    state: State,
    /// Why it failed.
    error: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = BuildState)]
enum State {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

fn describe(build: &core::Build) -> Build {
    let (state, error) = match build.state() {
        BuildState::Created | BuildState::Queued => (State::Queued, None),
        BuildState::Running => (State::Running, None),
        BuildState::Succeeded => (State::Succeeded, None),
        BuildState::Failed(problem) => (State::Failed, Some(problem.detail)),
        BuildState::Cancelled => (State::Cancelled, None),
    };
    Build {
        id: build.id.clone(),
        template: build.template.name.clone(),
        state,
        error,
        created_at: build.created_at,
    }
}

/// Queues a build, unless its recipe can't be read.
pub async fn start(
    server: &Server,
    key: &Arc<Key>,
    name: &str,
    request: BuildRequest,
) -> Result<Arc<core::Build>> {
    let spec = BuildSpec {
        name: name.into(),
        tags: Vec::new(),
        size: request.size(),
        max_size: Default::default(),
        may_be_machines: true,
    };
    let builds = server.builds.clone();
    let build = builds.create(key, spec)?;
    run_detached(async move {
        builds.start(&build, spawn_blocking(move || request.into_recipe()).await?)?;
        Ok(build)
    })
    .await
}

/// Start to build a template
///
/// The build waits in a queue, and goes on if the client leaves. It ends if the server stops.
#[utoipa::path(post, path = "/v1/templates/{template}/builds", tag = "templates", request_body = BuildRequest,
    responses((status = 202, description = "The build.", body = Build)))]
pub async fn start_build(
    server: ServerState,
    Caller(key): Caller,
    PathId(name): PathId<String>,
    JsonBody(request): JsonBody<BuildRequest>,
) -> Result<(StatusCode, Json<Build>)> {
    let build = start(&server, &key, &name, request).await?;
    Ok((StatusCode::ACCEPTED, Json(describe(&build))))
}

/// List the key's builds
///
/// Those that are under way, and the last 100 that have ended since the server started.
#[utoipa::path(get, path = "/v1/builds", tag = "templates", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Build>)))]
pub async fn list_builds(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Build>>> {
    let builds = server.builds.list(&key).into_iter();
    paging.page(
        builds.map(|build| (age_cursor(build.created_at, &build.id), build)),
        |build| describe(&build),
    )
}

/// Describe a build
#[utoipa::path(get, path = "/v1/builds/{build}", tag = "templates",
    responses((status = 200, description = "The build.", body = Build)))]
pub async fn get_build(
    server: ServerState,
    Caller(key): Caller,
    PathId(id): PathId<String>,
) -> Result<Json<Build>> {
    let build = server.builds.find(&key, &id)?;
    Ok(Json(describe(&build)))
}

/// Cancel a build
///
/// It answers when the build has ended, which may be in success. Any older template stays.
#[utoipa::path(delete, path = "/v1/builds/{build}", tag = "templates",
    responses((status = 200, description = "The build.", body = Build)))]
pub async fn cancel_build(
    server: ServerState,
    Caller(key): Caller,
    PathId(id): PathId<String>,
) -> Result<Json<Build>> {
    let build = server.builds.find(&key, &id)?;
    build.cancel();
    _ = build.result().await;
    Ok(Json(describe(&build)))
}

/// Follow a build's log
///
/// The server keeps its last 1,000 lines. The stream ends with `built`, or with `problem`.
#[utoipa::path(get, path = "/v1/builds/{build}/events", tag = "templates", params(FollowParams),
    responses((status = 200, description = "A stream.", body = Line, content_type = "application/x-ndjson")))]
pub async fn follow_build(
    server: ServerState,
    Caller(key): Caller,
    PathId(id): PathId<String>,
    QueryParams(params): QueryParams<FollowParams>,
) -> Result<Response> {
    let build = server.builds.find(&key, &id)?;
    let step = async |following: Option<(Arc<core::Build>, u64)>| {
        let (build, mut position) = following?;
        build.wait_for_lines(position).await;
        let (state, log) = build.read(position);
        let mut lines = Vec::new();
        for line in log {
            if line.position > position + 1 {
                lines.push(Event::Missed.into());
            }
            position = line.position;
            lines.push(Line {
                event: Event::Log { text: line.text },
                position: Some(position),
            });
        }
        if state.has_ended() {
            lines.push(state.problem().map_or(Event::Built.into(), Line::from));
            return Some((lines, None));
        }
        Some((lines, Some((build, position))))
    };
    let lines = stream::unfold(Some((build, params.position)), step).flat_map(stream::iter);
    Ok(streams::respond(lines.take_until(key.until_revoked())))
}
