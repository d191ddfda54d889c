//! Reads a request's key, headers and body.

use std::fmt::Display;
use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequestParts, State};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};

use crate::core::{Key, Server};
use crate::{Code, Problem, Result};

pub type ServerState = State<Arc<Server>>;

/// The key of a request, from `Authorization: Bearer` or `X-API-Key`.
pub struct Caller(pub Arc<Key>);

impl FromRequestParts<Arc<Server>> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        // Several extractors may ask for the key, and the request must count only once.
        if let Some(key) = parts.extensions.get::<Arc<Key>>() {
            return Ok(Self(key.clone()));
        }
        let secret = key_secret(&parts.headers).ok_or_else(|| {
            Code::Unauthorized.because("the request has no key; send `Authorization: Bearer KEY`")
        })?;
        let key = server.keys.authenticate(secret)?;
        parts.extensions.insert(key.clone());
        tracing::Span::current().record("key", key.id());
        Ok(Self(key))
    }
}

pub fn key_secret(headers: &HeaderMap) -> Option<&str> {
    let secret = header(headers, "x-api-key").or_else(|| bearer_token(headers));
    secret.map(str::trim)
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = header(headers, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

/// A header's value, if it is ASCII.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Reads a whole body, up to the server's limit.
pub async fn read_body(server: &Server, body: Body) -> Result<Bytes> {
    let limit = server.config.limits.body.0;
    let too_large =
        || Code::TooLarge.because(format!("the body is over the limit of {limit} bytes"));
    if body.size_hint().lower() > limit {
        return Err(too_large());
    }
    match Limited::new(body, limit as usize).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(incomplete_body(error)),
    }
}

pub fn incomplete_body(cause: impl Display) -> Problem {
    Code::Invalid.because(format!("the body was cut short: {cause}"))
}
