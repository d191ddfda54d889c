//! Extractors for the parts of a request. Each rejects bad input with a problem document.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Query, RawPathParams, Request};
use axum::http::request::Parts;

use crate::core::{Lease, SandboxEntry, Server, Volume};
use crate::http::extract::{Caller, read_body};
use crate::{Code, Problem, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// Describes the header that [`IdempotencyCache`](crate::http::idempotency::IdempotencyCache) reads.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct IdempotencyHeader {
    /// A repeat of a request that succeeded with this value answers with what that one made.
    #[param(rename = "Idempotency-Key", value_type = Option<String>, min_length = 1, max_length = 255, nullable = false)]
    _value: Option<Vec<u8>>,
}

/// A JSON object, whatever the `Content-Type`. An empty body counts as `{}`.
pub struct JsonBody<T>(pub T);

/// The query's parameters.
pub struct QueryParams<T>(pub T);

/// The caller's sandbox that the path names.
pub struct OwnedSandbox(pub Arc<SandboxEntry>);

/// A lease on the caller's sandbox that the path names.
pub struct RunningSandbox(pub Lease);

/// The caller's volume that the path names.
pub struct OwnedVolume(pub Arc<Volume>);

/// The path's first parameter.
pub struct OuterPathId(pub String);

/// The path's last parameter.
pub struct PathId<T>(pub T);

/// A time in seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "f64", into = "f64")]
#[schema(value_type = f64)]
pub struct Seconds(pub Duration);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for JsonBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let bytes = read_body(server, request.into_body()).await?;
        let text = match bytes.trim_ascii_start() {
            [] => b"{}",
            [b'{', ..] => &*bytes,
            _ => return Err(Code::Invalid.because("the body must be a JSON object")),
        };
        let object = axum::Json::from_bytes(text)
            .map_err(|rejection| Code::Invalid.because(rejection.body_text()))?;
        Ok(Self(object.0))
    }
}

impl<T: DeserializeOwned> FromRequestParts<Arc<Server>> for QueryParams<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Server>) -> Result<Self> {
        let query = Query::try_from_uri(&parts.uri)
            .map_err(|rejection| Code::Invalid.because(rejection.body_text()))?;
        Ok(Self(query.0))
    }
}

async fn path_values(parts: &mut Parts) -> Result<Vec<String>> {
    let all = RawPathParams::from_request_parts(parts, &())
        .await
        .map_err(|rejection| Code::Invalid.because(rejection.body_text()))?;
    Ok(all.iter().map(|(_, value)| value.into()).collect())
}

impl FromRequestParts<Arc<Server>> for OwnedSandbox {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Caller(key) = Caller::from_request_parts(parts, server).await?;
        let OuterPathId(id) = OuterPathId::from_request_parts(parts, server).await?;
        server.sandboxes.find_current(&key, &id).await.map(Self)
    }
}

impl FromRequestParts<Arc<Server>> for RunningSandbox {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let OwnedSandbox(entry) = OwnedSandbox::from_request_parts(parts, server).await?;
        server.sandboxes.lease(&entry).await.map(Self)
    }
}

impl FromRequestParts<Arc<Server>> for OwnedVolume {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Caller(key) = Caller::from_request_parts(parts, server).await?;
        let OuterPathId(name) = OuterPathId::from_request_parts(parts, server).await?;
        server.volumes().find(&key, &name).map(Self)
    }
}

impl FromRequestParts<Arc<Server>> for OuterPathId {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Server>) -> Result<Self> {
        let first = path_values(parts).await?.into_iter().next();
        Ok(Self(first.unwrap_or_default()))
    }
}

impl<T: std::str::FromStr> FromRequestParts<Arc<Server>> for PathId<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Server>) -> Result<Self> {
        let text = path_values(parts).await?.pop().unwrap_or_default();
        text.parse()
            .map(Self)
            .map_err(|_| Code::NotFound.because(format!("nothing has the id {text:?}")))
    }
}

impl TryFrom<f64> for Seconds {
    type Error = &'static str;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        match seconds {
            0.001..=4e9 => Ok(Self(Duration::from_secs_f64(seconds))),
            _ => Err("a time must be from 0.001 to 4e9 seconds"),
        }
    }
}

impl From<Seconds> for f64 {
    fn from(time: Seconds) -> Self {
        time.0.as_secs_f64()
    }
}
