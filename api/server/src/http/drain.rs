//! Reads and drops what a handler leaves of a request's body.
//!
//! Otherwise the connection closes, and a client that is still sending gets a broken pipe in place
//! of the response.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::EXPECT;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::runtime::Handle;
use tokio::time::timeout;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(120);

struct DrainOnDrop {
    body: Body,
    /// A client that awaits `100 Continue` sends nothing until the body is first read.
    is_arriving: bool,
}

pub fn drain_when_dropped(request: Request) -> Request {
    let is_arriving = !request.headers().contains_key(EXPECT);
    request.map(|body| Body::new(DrainOnDrop { body, is_arriving }))
}

impl HttpBody for DrainOnDrop {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        self.is_arriving = true;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.is_arriving = matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if self.is_arriving
            && !self.body.is_end_stream()
            && let Ok(runtime) = Handle::try_current()
        {
            let mut body = std::mem::take(&mut self.body);
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { timeout(DRAIN_TIMEOUT, drain).await });
        }
    }
}
