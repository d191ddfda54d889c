//! Single runs, alone and in batches. Each is one program in a clean sandbox.

mod batch;
mod job;
mod outputs;
mod relay;
mod request;

use std::num::NonZeroUsize;

use axum::Json;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

pub use self::batch::{Batch, BatchLine, RunFields};
use self::job::Admitted;
use self::request::RunRequest;
use super::events::Line;
use super::extract::JsonBody;
use super::streams;
use crate::http::extract::{Caller, ServerState};
use crate::problem::check_range;
use crate::report::Report;
use crate::{Code, Result};

const MAX_RUNS: usize = 100_000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchRequest {
    /// Any fields of `RunRequest`, for all the runs.
    #[serde(default)]
    #[schema(value_type = Object)]
    defaults: RunFields,
    /// Any fields of `RunRequest`, for each run. They replace the defaults, but `env`, `files`, `files_base64` and `policy` are merged with them by name.
    #[schema(value_type = Vec<Object>)]
    runs: Vec<Box<RawValue>>,
    /// How many run at once, within the key's limits. The default is the number of the server's CPUs.
    #[schema(value_type = Option<u32>, minimum = 1)]
    concurrency: Option<NonZeroUsize>,
}

/// Run a program in a fresh sandbox
#[utoipa::path(post, path = "/v1/run", tag = "run", request_body = RunRequest, responses(
    (status = 200, description = "The result, or on request a stream that ends with it.", content(
        (Report = "application/json"), (Line = "application/x-ndjson"),
    )),
))]
pub async fn run(
    server: ServerState,
    Caller(key): Caller,
    headers: HeaderMap,
    JsonBody(request): JsonBody<RunRequest>,
) -> Result<Response> {
    let plan = request.plan(&server, &key)?;
    let admitted = Admitted::new(&server, &key, key.secret_hash(), &plan).await?;
    if streams::is_requested(&headers) {
        return Ok(streams::respond(admitted.stream(plan)));
    }
    Ok(Json(admitted.report(plan).await?).into_response())
}

/// Run many programs, each in a clean sandbox
#[utoipa::path(post, path = "/v1/batch", tag = "run", request_body = BatchRequest, responses(
    (status = 200, description = "A line for each run, in the order in which they end.", body = BatchLine, content_type = "application/x-ndjson"),
))]
pub async fn run_batch(
    server: ServerState,
    Caller(key): Caller,
    JsonBody(request): JsonBody<BatchRequest>,
) -> Result<Response> {
    check_range("the number of runs", request.runs.len(), 0..=MAX_RUNS)?;
    let batch = Batch::new(server.0, key, request.defaults, request.concurrency)?;
    let runs = request.runs.into_iter().map(|run| {
        serde_json::from_str(run.get())
            .map_err(|error| Code::Invalid.because(format!("a run must be a JSON object: {error}")))
    });
    Ok(streams::respond(batch.run(stream::iter(runs))))
}
