//! The Connect RPC protocol, with its JSON codec.
//!
//! A unary call is a plain JSON body each way. In a stream each message follows a byte of flags
//! and its length, and the reply's last one holds the outcome.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, BodyDataStream};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::outlet::Outlet;
use super::refusal::{Code, Refusal, Result};
use super::request::{self, header, media_type};
use crate::Server;

const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
const PREFIX: usize = 5;
const END_OF_STREAM: u8 = 2;
/// With the words that the SDKs have for a stream that E2B breaks off, which programs look for.
const GONE_MEANWHILE: &str = "; the sandbox was killed or reached its end of life, or was paused";
const DEFAULT_KEEPALIVE_SECONDS: u32 = 50;

/// Refuses other codecs, and words every refusal as Connect does.
pub async fn speak(request: Request, next: Next) -> Response {
    let is_stream = media_type(request.headers()) == STREAMING;
    let mut response = match is_stream || media_type(request.headers()) == UNARY {
        true => next.run(request).await,
        false => Refusal::unsupported("a codec other than JSON").into_response(),
    };
    match response.extensions_mut().remove::<Refusal>() {
        None => response,
        Some(refusal) if is_stream => streamed(ending(Err(refusal))),
        Some(refusal) => (response.status(), Json(error(&refusal))).into_response(),
    }
}

/// The answer to a stream from the client.
pub fn only_reply(message: &Value) -> Response {
    streamed([envelope(0, message), ending(Ok(()))].concat())
}

fn streamed(envelopes: Vec<u8>) -> Response {
    ([(CONTENT_TYPE, STREAMING)], envelopes).into_response()
}

fn envelope(flags: u8, message: &Value) -> Vec<u8> {
    let text = message.to_string();
    let length = (text.len() as u32).to_be_bytes();
    [&[flags][..], &length, text.as_bytes()].concat()
}

fn ending(outcome: Result<()>) -> Vec<u8> {
    let message = outcome.map_or_else(|it| json!({"error": error(&it)}), |()| json!({}));
    envelope(END_OF_STREAM, &message)
}

fn error(refusal: &Refusal) -> Value {
    json!({"code": refusal.code.connect_name(), "message": refusal.message})
}

/// The messages of a stream from the client.
pub struct Incoming {
    body: BodyDataStream,
    unread: Vec<u8>,
    /// For each message, in bytes.
    limit: u64,
}

impl Incoming {
    pub fn new(body: Body, limit: u64) -> Self {
        Self {
            body: body.into_data_stream(),
            unread: Vec::new(),
            limit,
        }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(&[flags, length @ ..]) = self.unread.first_chunk::<PREFIX>() {
                let length = u32::from_be_bytes(length) as usize;
                if flags != 0 {
                    return Err(Refusal::unsupported("a compressed message"));
                } else if length as u64 > self.limit {
                    let message = format!("the message is over the limit of {} bytes", self.limit);
                    return Err(Refusal::new(Code::TooLarge, message));
                } else if let Some(text) = self.unread.get(PREFIX..PREFIX + length) {
                    let message = request::parse(text);
                    self.unread.drain(..PREFIX + length);
                    return message.map(Some);
                }
            }
            match self.body.next().await {
                Some(Ok(bytes)) => self.unread.extend(&bytes),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(Refusal::invalid("the request ends within a message")),
            }
        }
    }
}

/// The one message of a call that is answered with a stream.
pub struct Opening<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for Opening<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let mut messages = Incoming::new(request.into_body(), server.config.limits.body.0);
        let first = messages.next::<Box<RawValue>>().await?;
        match (first, messages.next::<Box<RawValue>>().await?) {
            (Some(message), None) => request::parse(message.get().as_bytes()).map(Self),
            _ => Err(Refusal::invalid("this call takes exactly one message")),
        }
    }
}

/// The times that a client sets for a stream.
#[derive(Clone, Copy)]
pub struct Pace {
    pub deadline: Option<Instant>,
    keepalive: Duration,
}

impl<S: Sync> FromRequestParts<S> for Pace {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let number = |name| {
            let number = header(&parts.headers, name).map(str::parse::<u64>);
            let bad = |_| Refusal::invalid(format!("the header {name} must be a whole number"));
            Ok::<_, Refusal>(number.transpose().map_err(bad)?.filter(|&it| it > 0))
        };
        // The protocol allows ten digits.
        let timeout = number("connect-timeout-ms")?.map(|it| it.min(9_999_999_999));
        let keepalive = number("keepalive-ping-interval")?.and_then(|it| it.try_into().ok());
        Ok(Self {
            deadline: timeout.map(|it| Instant::now() + Duration::from_millis(it)),
            keepalive: Duration::from_secs(keepalive.unwrap_or(DEFAULT_KEEPALIVE_SECONDS).into()),
        })
    }
}

/// A stream to the client.
pub struct Replies {
    outlet: Outlet,
    pace: Pace,
}

impl Replies {
    pub fn open(pace: Pace) -> (Self, Response) {
        let (outlet, response) = Outlet::open(STREAMING);
        (Self { outlet, pace }, response)
    }

    pub async fn send(&self, message: Value) {
        self.outlet.send(envelope(0, &message)).await;
    }

    /// Runs `work` until it ends, the deadline passes or the client leaves. Gives what to
    /// [`close`](Self::close) with.
    pub async fn attend(
        &self,
        keepalive: Value,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let deadline = self.pace.deadline;
        let keepalive = envelope(0, &keepalive).into();
        tokio::select! {
            outcome = work => outcome,
            never = self.outlet.repeat(self.pace.keepalive, keepalive) => match never {},
            () = self.outlet.abandoned() => Err(Refusal::new(Code::Gone, "the client has left")),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                Err(Refusal::new(Code::TimedOut, "the call's deadline has passed"))
            }
        }
    }

    pub async fn close(self, mut outcome: Result<()>) {
        if let Err(refusal) = &mut outcome
            && refusal.code == Code::Gone
        {
            refusal.message += GONE_MEANWHILE;
        }
        self.outlet.send(ending(outcome)).await;
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;

    use super::*;

    async fn read(pieces: [&[u8]; 2]) -> Result<Vec<Value>> {
        let pieces = pieces.map(|it| Ok::<_, Infallible>(it.to_vec()));
        let mut incoming = Incoming::new(Body::from_stream(stream::iter(pieces)), 16);
        let mut messages = Vec::new();
        while let Some(message) = incoming.next().await? {
            messages.push(message);
        }
        Ok(messages)
    }

    #[tokio::test]
    async fn messages_survive_any_split() {
        let messages = [json!({"text": "é"}), json!({})];
        let bytes = messages.each_ref().map(|it| envelope(0, it)).concat();
        for split in 0..=bytes.len() {
            let read = read(bytes.split_at(split).into()).await;
            assert_eq!(read.unwrap(), messages);
        }
    }

    #[tokio::test]
    async fn bad_envelopes_are_refused() {
        for (bytes, code) in [
            (&b"\0\0\0\0\x03{}"[..], Code::Invalid),
            (b"\0\0", Code::Invalid),
            (b"\x01\0\0\0\x02{}", Code::Unsupported),
            (b"\0\0\0\0\x11", Code::TooLarge),
            (b"\0\xff\xff\xff\xff", Code::TooLarge),
        ] {
            assert_eq!(read([bytes, b""]).await.unwrap_err().code, code);
        }
    }
}
