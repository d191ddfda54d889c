//! HTTP bodies for a thread that blocks.

use std::io::{self, ErrorKind, Read, Write};

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::commands::sandbox::client::RequestBody;

const MAX_QUEUED_CHUNKS: usize = 4;

/// Writes a request's body, which ends when this is dropped.
pub struct BodyWriter(mpsc::Sender<io::Result<Frame<Bytes>>>);

impl BodyWriter {
    pub fn new() -> (Self, RequestBody) {
        let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHUNKS);
        let frames = stream::poll_fn(move |context| receiver.poll_recv(context));
        (Self(sender), StreamBody::new(frames).boxed_unsync())
    }

    /// Whether the request has ended before its body.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Breaks the request off, so that the server doesn't take the body for complete.
    pub fn abort(&self) {
        _ = self.0.blocking_send(Err(ErrorKind::Interrupted.into()));
    }
}

impl Write for BodyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let frame = Frame::data(Bytes::copy_from_slice(bytes));
        self.0
            .blocking_send(Ok(frame))
            .map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a response's body.
pub struct BodyReader {
    body: Incoming,
    unread: Bytes,
    runtime: Handle,
}

impl BodyReader {
    pub fn new(body: Incoming) -> Self {
        Self {
            body,
            unread: Bytes::new(),
            runtime: Handle::current(),
        }
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(frame) = self.runtime.block_on(self.body.frame()) else {
                return Ok(0);
            };
            let cause =
                "the transfer broke off, as it does if a file is unreadable or changes meanwhile";
            let frame = frame.map_err(|_| io::Error::other(cause))?;
            self.unread = frame.into_data().unwrap_or_default();
        }
        let count = buffer.len().min(self.unread.len());
        buffer[..count].copy_from_slice(&self.unread.split_to(count));
        Ok(count)
    }
}
