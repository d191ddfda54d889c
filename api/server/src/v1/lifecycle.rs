//! Lifecycle events, as a stream and through webhooks.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::extract::{JsonBody, PathId, QueryParams};
use super::paging::{Page, Paging};
use super::streams;
use crate::Result;
use crate::core::{self, LifecycleLine, age_cursor};
use crate::http::extract::{Caller, ServerState};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EventParams {
    /// The `position` of the last line that was received. By default only new events come.
    position: Option<u64>,
    /// Follows every key's sandboxes. Only for an admin.
    #[serde(default)]
    all_keys: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookRequest {
    /// Where to send each of the key's events, within its ceiling.
    url: String,
}

#[derive(Serialize, ToSchema)]
pub struct Webhook {
    id: String,
    url: String,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    /// Why the latest attempt failed, if it did.
    last_error: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct NewWebhook {
    #[serde(flatten)]
    webhook: Webhook,
    /// What its requests are signed with. It is shown only now.
    secret: String,
}

fn describe(webhook: Arc<core::Webhook>) -> Webhook {
    Webhook {
        id: webhook.record.id.clone(),
        url: webhook.record.url.clone(),
        created_at: webhook.record.created_at,
        last_error: webhook.last_error(),
    }
}

/// Follow the changes in sandboxes' lives
///
/// The stream ends when the key changes or the server stops.
#[utoipa::path(get, path = "/v1/events", tag = "events", params(EventParams),
    responses((status = 200, description = "A line for each event.", body = LifecycleLine, content_type = "application/x-ndjson")))]
pub async fn follow_events(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(params): QueryParams<EventParams>,
) -> Result<Response> {
    let key_changed = key.until_changed();
    key.check_valid()?;
    server.exchange_events().await?;
    let mut log = &key.events;
    if params.all_keys {
        key.check_admin()?;
        log = &server.sandboxes.events.log;
    }
    let position = params.position.unwrap_or_else(|| log.end());
    let started = params
        .position
        .is_none()
        .then_some(LifecycleLine::Started { position });
    let lines = stream::iter(started).chain(log.follow(position));
    Ok(streams::respond(lines.take_until(key_changed)))
}

/// Send the key's lifecycle events to an address
#[utoipa::path(post, path = "/v1/webhooks", tag = "events", request_body = WebhookRequest,
    responses((status = 201, description = "The webhook and its secret.", body = NewWebhook)))]
pub async fn add_webhook(
    server: ServerState,
    Caller(key): Caller,
    JsonBody(request): JsonBody<WebhookRequest>,
) -> Result<(StatusCode, Json<NewWebhook>)> {
    let webhook = server.webhooks.add(key, request.url).await?;
    let new = NewWebhook {
        secret: webhook.record.secret.clone(),
        webhook: describe(webhook),
    };
    Ok((StatusCode::CREATED, Json(new)))
}

/// List the key's webhooks, oldest first
#[utoipa::path(get, path = "/v1/webhooks", tag = "events", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Webhook>)))]
pub async fn list_webhooks(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Webhook>>> {
    let webhooks = server.webhooks.list(&key).into_iter();
    let webhooks = webhooks.map(|webhook| {
        (
            age_cursor(webhook.record.created_at, &webhook.record.id),
            webhook,
        )
    });
    paging.page(webhooks, describe)
}

/// Delete a webhook
#[utoipa::path(delete, path = "/v1/webhooks/{webhook}", tag = "events",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_webhook(
    server: ServerState,
    Caller(key): Caller,
    PathId(id): PathId<String>,
) -> Result<StatusCode> {
    server.webhooks.remove(&key, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
