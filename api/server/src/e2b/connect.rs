//! The Connect RPC protocol, with its JSON codec.
//!
//! A unary call is a plain JSON body each way. In a stream each message follows a byte of flags
//! and its length, and the response's last message holds the outcome.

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

use super::body_sender::BodySender;
use super::error::{E2bError, ErrorCode, Result};
use super::extract::{self, media_type};
use crate::Code;
use crate::core::Server;
use crate::http::extract::header;

const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
const PREFIX_BYTES: usize = 5;
const END_OF_STREAM: u8 = 2;
/// The SDKs' wording for a stream that E2B breaks off. Programs match on it.
const STREAM_BROKEN_SUFFIX: &str =
    "; the sandbox was killed or reached its end of life, or was paused";
const DEFAULT_KEEPALIVE_SECONDS: u32 = 50;

/// Middleware that refuses codecs other than JSON, and puts every error in Connect's format.
pub async fn middleware(request: Request, next: Next) -> Response {
    let is_stream = media_type(request.headers()) == STREAMING;
    let mut response = match media_type(request.headers()) {
        STREAMING | UNARY => next.run(request).await,
        _ => E2bError::unsupported("a codec other than JSON").into_response(),
    };
    match response.extensions_mut().remove::<E2bError>() {
        None => response,
        Some(error) if is_stream => streamed(final_message(Err(error))),
        Some(error) => (response.status(), Json(error_json(&error))).into_response(),
    }
}

/// The single response to a stream from the client.
pub fn single_response(message: &Value) -> Response {
    streamed([envelope(0, message), final_message(Ok(()))].concat())
}

fn streamed(envelopes: Vec<u8>) -> Response {
    ([(CONTENT_TYPE, STREAMING)], envelopes).into_response()
}

fn envelope(flags: u8, message: &Value) -> Vec<u8> {
    let text = message.to_string();
    let length = (text.len() as u32).to_be_bytes();
    [&[flags][..], &length, text.as_bytes()].concat()
}

fn final_message(outcome: Result<()>) -> Vec<u8> {
    let message = match outcome {
        Ok(()) => json!({}),
        Err(error) => json!({"error": error_json(&error)}),
    };
    envelope(END_OF_STREAM, &message)
}

fn error_json(error: &E2bError) -> Value {
    json!({"code": error.code.connect_name(), "message": error.message})
}

/// The messages of a stream from the client.
pub struct RequestStream {
    body: BodyDataStream,
    unread: Vec<u8>,
    /// The most bytes that one message may have.
    limit: u64,
}

impl RequestStream {
    pub fn new(body: Body, limit: u64) -> Self {
        Self {
            body: body.into_data_stream(),
            unread: Vec::new(),
            limit,
        }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(&[flags, length @ ..]) = self.unread.first_chunk::<PREFIX_BYTES>() {
                let length = u32::from_be_bytes(length) as usize;
                if flags != 0 {
                    return Err(E2bError::unsupported("a compressed message"));
                } else if length as u64 > self.limit {
                    return Err(E2bError::new(
                        Code::TooLarge,
                        format!("the message is over the limit of {} bytes", self.limit),
                    ));
                } else if let Some(text) = self.unread.get(PREFIX_BYTES..PREFIX_BYTES + length) {
                    let message = extract::parse(text);
                    self.unread.drain(..PREFIX_BYTES + length);
                    return message.map(Some);
                }
            }
            match self.body.next().await {
                Some(Ok(bytes)) => self.unread.extend(&bytes),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(E2bError::invalid("the request ends within a message")),
            }
        }
    }
}

/// The one message of a call that is answered with a stream.
pub struct SingleMessage<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for SingleMessage<T> {
    type Rejection = E2bError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let mut messages = RequestStream::new(request.into_body(), server.config.limits.body.0);
        let first = messages.next::<Box<RawValue>>().await?;
        match (first, messages.next::<Box<RawValue>>().await?) {
            (Some(message), None) => extract::parse(message.get().as_bytes()).map(Self),
            _ => Err(E2bError::invalid("this call takes exactly one message")),
        }
    }
}

/// The deadline and the keepalive interval that a client sets for a stream.
#[derive(Clone, Copy)]
pub struct StreamTiming {
    pub deadline: Option<Instant>,
    keepalive: Duration,
}

impl<S: Sync> FromRequestParts<S> for StreamTiming {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let number = |name| {
            let number = header(&parts.headers, name).map(str::parse::<u64>);
            let invalid =
                |_| E2bError::invalid(format!("the header {name} must be a whole number"));
            Ok::<_, E2bError>(
                number
                    .transpose()
                    .map_err(invalid)?
                    .filter(|&number| number > 0),
            )
        };
        // The protocol allows ten digits.
        let timeout = number("connect-timeout-ms")?.map(|millis| millis.min(9_999_999_999));
        let keepalive =
            number("keepalive-ping-interval")?.and_then(|seconds| seconds.try_into().ok());
        Ok(Self {
            deadline: timeout.map(|millis| Instant::now() + Duration::from_millis(millis)),
            keepalive: Duration::from_secs(keepalive.unwrap_or(DEFAULT_KEEPALIVE_SECONDS).into()),
        })
    }
}

/// A stream to the client.
pub struct ResponseStream {
    sender: BodySender,
    timing: StreamTiming,
}

impl ResponseStream {
    pub fn open(timing: StreamTiming) -> (Self, Response) {
        let (sender, response) = BodySender::open(STREAMING);
        (Self { sender, timing }, response)
    }

    pub async fn send(&self, message: Value) {
        self.sender.send(envelope(0, &message)).await;
    }

    /// Runs `work` until it ends, the deadline passes or the client disconnects. Returns the
    /// outcome to pass to [`close`](Self::close).
    pub async fn run(
        &self,
        keepalive: Value,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let deadline = self.timing.deadline;
        let keepalive = envelope(0, &keepalive).into();
        tokio::select! {
            outcome = work => outcome,
            never = self.sender.repeat(self.timing.keepalive, keepalive) => match never {},
            () = self.sender.disconnected() => Err(E2bError::new(ErrorCode::NotRunning, "the client has left")),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                Err(E2bError::new(ErrorCode::TimedOut, "the call's deadline has passed"))
            }
        }
    }

    pub async fn close(self, mut outcome: Result<()>) {
        if let Err(error) = &mut outcome
            && error.code == ErrorCode::NotRunning
        {
            error.message += STREAM_BROKEN_SUFFIX;
        }
        self.sender.send(final_message(outcome)).await;
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;

    use super::*;

    async fn read(pieces: [&[u8]; 2]) -> Result<Vec<Value>> {
        let pieces = pieces.map(|piece| Ok::<_, Infallible>(piece.to_vec()));
        let mut incoming = RequestStream::new(Body::from_stream(stream::iter(pieces)), 16);
        let mut messages = Vec::new();
        while let Some(message) = incoming.next().await? {
            messages.push(message);
        }
        Ok(messages)
    }

    #[tokio::test]
    async fn messages_survive_any_split() {
        let messages = [json!({"text": "é"}), json!({})];
        let bytes = messages
            .each_ref()
            .map(|message| envelope(0, message))
            .concat();
        for split in 0..=bytes.len() {
            let read = read(bytes.split_at(split).into()).await;
            assert_eq!(read.unwrap(), messages);
        }
    }

    #[tokio::test]
    async fn bad_envelopes_are_refused() {
        for (bytes, code) in [
            (&b"\0\0\0\0\x03{}"[..], Code::Invalid.into()),
            (b"\0\0", Code::Invalid.into()),
            (b"\x01\0\0\0\x02{}", ErrorCode::Unsupported),
            (b"\0\0\0\0\x11", Code::TooLarge.into()),
            (b"\0\xff\xff\xff\xff", Code::TooLarge.into()),
        ] {
            assert_eq!(read([bytes, b""]).await.unwrap_err().code, code);
        }
    }
}
