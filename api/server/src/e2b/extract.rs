//! Extractors for the parts of a request. Each rejects bad input in E2B's format.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{self, FromRequest, FromRequestParts, Path, Request};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::error::{E2bError, Result};
use crate::Code;
use crate::core::{Key, SandboxEntry, SandboxRecord, SandboxState, Server, SizeRequest};
use crate::http::extract::{Caller, header, read_body};
use crate::http::idempotency::{Attempt, IdempotencyCache};

pub const SANDBOX_ID: &str = "e2b-sandbox-id";

/// A JSON body. An empty body counts as `{}`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for JsonBody<T> {
    type Rejection = E2bError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let body = read_body(server, request.into_body()).await?;
        parse(if body.is_empty() { b"{}" } else { &body }).map(Self)
    }
}

/// The JSON body of a request that creates something, and may have an `Idempotency-Key`.
pub struct IdempotentBody<T>(pub T, pub Attempt);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for IdempotentBody<T> {
    type Rejection = E2bError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let ApiKey(key) = ApiKey::from_request_parts(&mut parts, server).await?;
        let JsonBody(body) =
            JsonBody::<Box<RawValue>>::from_request(Request::new(body), server).await?;

        let Extension(cache) =
            Extension::<Arc<IdempotencyCache>>::from_request_parts(&mut parts, server)
                .await
                .map_err(|error| E2bError::new(Code::Internal, error))?;
        Ok(Self(
            parse(body.get().as_bytes())?,
            cache.begin(&parts.headers, &key, (parts.uri.path(), body.get()))?,
        ))
    }
}

pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = extract::Query::try_from_uri(&parts.uri).map_err(E2bError::invalid)?;
        Ok(Self(query.0))
    }
}

/// The request's key.
pub struct ApiKey(pub Arc<Key>);

impl FromRequestParts<Arc<Server>> for ApiKey {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        Ok(Self(Caller::from_request_parts(parts, server).await?.0))
    }
}

/// The sandbox in the request's path, if it is the key's.
pub struct OwnedSandboxOrLost(pub Arc<Server>, pub Arc<SandboxEntry>);

impl FromRequestParts<Arc<Server>> for OwnedSandboxOrLost {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let ApiKey(key) = ApiKey::from_request_parts(parts, server).await?;
        let Path(id) = Path::<String>::from_request_parts(parts, server)
            .await
            .map_err(E2bError::invalid)?;
        Ok(Self(
            server.clone(),
            server.sandboxes.find_current(&key, &id).await?,
        ))
    }
}

/// Like [`OwnedSandboxOrLost`], but a lost sandbox is not found, since E2B has no such state.
pub struct OwnedSandbox(pub Arc<Server>, pub Arc<SandboxEntry>);

impl FromRequestParts<Arc<Server>> for OwnedSandbox {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let OwnedSandboxOrLost(server, entry) =
            OwnedSandboxOrLost::from_request_parts(parts, server).await?;
        match entry.state() {
            SandboxState::Lost => Err(E2bError::new(
                Code::NotFound,
                entry.read(SandboxRecord::lost_error),
            )),
            _ => Ok(Self(server, entry)),
        }
    }
}

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_json::from_slice(text).map_err(|error| {
        let message = error.to_string();
        match message
            .strip_prefix("unknown field ")
            .and_then(|rest| rest.split(',').next())
        {
            Some(field) => E2bError::unsupported(format_args!("the field {field}")),
            None => E2bError::invalid(format_args!("the request is malformed: {message}")),
        }
    })
}

pub fn size_request(cpu_count: Option<u8>, memory_mb: Option<u32>) -> SizeRequest {
    SizeRequest {
        cpus: cpu_count,
        memory: memory_mb.map(|mb| u64::from(mb) << 20),
        disk: None,
    }
}

/// The content type without its parameters.
pub fn media_type(headers: &HeaderMap) -> &str {
    let content_type = header(headers, "content-type").unwrap_or_default();
    content_type.split(';').next().unwrap_or_default().trim()
}
