//! Reads the parts of a request, and refuses in E2B's way what is wrong with them.

use std::sync::Arc;

use axum::extract::{self, FromRequest, FromRequestParts, Path, Request};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::refusal::{Code, Refusal, Result};
use crate::v1::{Claim, Idempotency, Whole};
use crate::{Caller, Entry, Key, Record, Server, State};

/// A JSON body. An empty one counts as `{}`.
pub struct Message<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for Message<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        match &*Whole::from_request(request, server).await?.0 {
            b"" => parse(b"{}"),
            text => parse(text),
        }
        .map(Self)
    }
}

/// A JSON body that asks for something new, which a repeat with its `Idempotency-Key` gets again.
pub struct Creation<T>(pub T, pub Claim);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for Creation<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let Holder(key) = Holder::from_request_parts(&mut parts, server).await?;
        let Message(body) =
            Message::<Box<RawValue>>::from_request(Request::new(body), server).await?;
        let message = parse(body.get().as_bytes())?;
        let claim =
            Idempotency::of(&parts.headers)?.claim(server, &key, (parts.uri.path(), body.get()))?;
        Ok(Self(message, claim))
    }
}

pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = extract::Query::try_from_uri(&parts.uri).map_err(Refusal::invalid)?;
        Ok(Self(query.0))
    }
}

/// The request's key.
pub struct Holder(pub Arc<Key>);

impl FromRequestParts<Arc<Server>> for Holder {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        Ok(Self(Caller::from_request_parts(parts, server).await?.0))
    }
}

/// The sandbox in the request's path, if it is the key's.
pub struct OwnedOrLost(pub Arc<Server>, pub Arc<Entry>);

impl FromRequestParts<Arc<Server>> for OwnedOrLost {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Holder(key) = Holder::from_request_parts(parts, server).await?;
        let id = Path::<String>::from_request_parts(parts, server).await;
        let Path(id) = id.map_err(Refusal::invalid)?;
        Ok(Self(server.clone(), server.find_current(&key, &id).await?))
    }
}

/// The same, unless it is lost. E2B has no such state.
pub struct Owned(pub Arc<Server>, pub Arc<Entry>);

impl FromRequestParts<Arc<Server>> for Owned {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let OwnedOrLost(server, entry) = OwnedOrLost::from_request_parts(parts, server).await?;
        match entry.state() {
            State::Lost => Err(Refusal::new(Code::NotFound, entry.read(Record::loss))),
            _ => Ok(Self(server, entry)),
        }
    }
}

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_json::from_slice(text).map_err(|error| {
        let message = error.to_string();
        match message
            .strip_prefix("unknown field ")
            .and_then(|it| it.split(',').next())
        {
            Some(field) => Refusal::unsupported(format_args!("the field {field}")),
            None => Refusal::invalid(format_args!("the request is malformed: {message}")),
        }
    })
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The content type without its parameters.
pub fn media_type(headers: &HeaderMap) -> &str {
    let content_type = header(headers, "content-type").unwrap_or_default();
    content_type.split(';').next().unwrap_or_default().trim()
}
