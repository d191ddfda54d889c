//! A response body that a task writes while it is being sent.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc;

pub struct BodySender(mpsc::Sender<io::Result<Bytes>>);

impl BodySender {
    pub fn open(content_type: &'static str) -> (Self, Response) {
        let (sender, mut receiver) = mpsc::channel(1);
        let body = Body::from_stream(stream::poll_fn(move |task| receiver.poll_recv(task)));
        (
            Self(sender),
            ([(CONTENT_TYPE, content_type)], body).into_response(),
        )
    }

    /// Waits while the client is slow. If it has disconnected, the bytes are dropped.
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        _ = self.0.send(Ok(bytes.into())).await;
    }

    /// Sends `bytes` after each `interval`.
    pub async fn repeat(&self, interval: Duration, bytes: Bytes) -> Infallible {
        loop {
            tokio::time::sleep(interval).await;
            self.send(bytes.clone()).await;
        }
    }

    /// Breaks the connection, which makes the SDKs ask whether the sandbox still runs.
    pub async fn abort(&self) {
        _ = self.0.send(Err(io::ErrorKind::BrokenPipe.into())).await;
    }

    /// Waits until the client has disconnected.
    pub async fn disconnected(&self) {
        self.0.closed().await;
    }
}
