//! Reads the parts of a request. Whatever is wrong with one is a problem document.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Query, RawPathParams, Request};
use axum::http::request::Parts;
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Caller, Code, Entry, Lease, Problem, Result, Server};

/// A whole body, within the server's limit.
pub struct Whole(pub Bytes);

/// A JSON object, whatever the `Content-Type`. No body is an empty one.
pub struct Object<T>(pub T);

/// The query's parameters.
pub struct Options<T>(pub T);

/// The caller's sandbox that the path names.
pub struct Owned(pub Arc<Entry>);

/// The same, running.
pub struct Running(pub Lease);

/// The path's last parameter.
pub struct Id<T>(pub T);

/// A time in seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "f64", into = "f64")]
#[schema(value_type = f64)]
pub struct Seconds(pub Duration);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    #[default]
    Python,
    JavaScript,
    Bash,
}

impl FromRequest<Arc<Server>> for Whole {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let limit = server.config.limits.body.0;
        let too_large =
            || Code::TooLarge.because(format!("the body is over the limit of {limit} bytes"));
        if request.body().size_hint().lower() > limit {
            return Err(too_large());
        }
        match Limited::new(request.into_body(), limit as usize)
            .collect()
            .await
        {
            Ok(body) => Ok(Self(body.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
            Err(error) => Err(cut_short(error)),
        }
    }
}

pub fn cut_short(cause: impl std::fmt::Display) -> Problem {
    Code::Invalid.because(format!("the body was cut short: {cause}"))
}

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for Object<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let Whole(bytes) = Whole::from_request(request, server).await?;
        let text = match bytes.trim_ascii_start() {
            [] => b"{}",
            [b'{', ..] => &*bytes,
            _ => return Err(Code::Invalid.because("the body must be a JSON object")),
        };
        let object =
            axum::Json::from_bytes(text).map_err(|it| Code::Invalid.because(it.body_text()))?;
        Ok(Self(object.0))
    }
}

impl<T: DeserializeOwned> FromRequestParts<Arc<Server>> for Options<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Server>) -> Result<Self> {
        let query =
            Query::try_from_uri(&parts.uri).map_err(|it| Code::Invalid.because(it.body_text()))?;
        Ok(Self(query.0))
    }
}

async fn path_values(parts: &mut Parts) -> Result<Vec<String>> {
    let all = RawPathParams::from_request_parts(parts, &()).await;
    let all = all.map_err(|it| Code::Invalid.because(it.body_text()))?;
    Ok(all.iter().map(|(_, value)| value.into()).collect())
}

impl FromRequestParts<Arc<Server>> for Owned {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Caller(key) = Caller::from_request_parts(parts, server).await?;
        let id = path_values(parts)
            .await?
            .into_iter()
            .next()
            .unwrap_or_default();
        server.find_current(&key, &id).await.map(Self)
    }
}

impl FromRequestParts<Arc<Server>> for Running {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Owned(entry) = Owned::from_request_parts(parts, server).await?;
        server.lease(&entry).await.map(Self)
    }
}

impl<T: std::str::FromStr> FromRequestParts<Arc<Server>> for Id<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Server>) -> Result<Self> {
        let text = path_values(parts).await?.pop().unwrap_or_default();
        (text.parse().map(Self))
            .map_err(|_| Code::NotFound.because(format!("nothing has the id {text:?}")))
    }
}

impl Seconds {
    pub fn from_millis(millis: u64) -> Self {
        Self(Duration::from_millis(millis))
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

impl From<Language> for spacelet_vmm::Language {
    fn from(language: Language) -> Self {
        match language {
            Language::Python => Self::Python,
            Language::JavaScript => Self::JavaScript,
            Language::Bash => Self::Bash,
        }
    }
}

impl From<spacelet_vmm::Language> for Language {
    fn from(language: spacelet_vmm::Language) -> Self {
        match language {
            spacelet_vmm::Language::JavaScript => Self::JavaScript,
            spacelet_vmm::Language::Bash => Self::Bash,
            _ => Self::Python,
        }
    }
}
