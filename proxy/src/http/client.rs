//! An HTTP/1 client's stream, shared between hyper and the loop that drives it.

use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Stream, lock};

/// A reference to it is a stream.
pub(super) struct Client<'a>(Mutex<State<'a>>);

struct State<'a> {
    stream: &'a mut dyn Stream,
    is_behind: bool,
}

impl<'a> Client<'a> {
    pub(super) fn new(stream: &'a mut dyn Stream) -> Self {
        Self(Mutex::new(State {
            stream,
            is_behind: false,
        }))
    }

    /// Whether the last write or flush had to wait, so that its writer still holds bytes.
    pub(super) fn is_behind(&self) -> bool {
        lock(&self.0).is_behind
    }

    fn send<T>(&self, step: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<T>) -> Poll<T> {
        let mut state = lock(&self.0);
        let progress = step(Pin::new(&mut *state.stream));
        state.is_behind = progress.is_pending();
        progress
    }
}

impl AsyncRead for &Client<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *lock(&self.0).stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for &Client<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.send(|stream| stream.poll_write(cx, data))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(|stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(|stream| stream.poll_shutdown(cx))
    }
}
