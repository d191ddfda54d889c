//! An HTTP/1 client's stream, shared between hyper and the loop that drives it.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Stream, lock};

/// How far the stream is read ahead. A reset behind more unread bytes than this is noticed only
/// when hyper reads them.
const MAX_READ_AHEAD: usize = 4096;

/// The client's stream. `&SharedStream` implements `AsyncRead` and `AsyncWrite`.
pub(super) struct SharedStream<'a>(Mutex<State<'a>>);

struct State<'a> {
    stream: &'a mut dyn Stream,
    is_write_pending: bool,
    read_ahead: Vec<u8>,
    is_at_eof: bool,
}

impl<'a> SharedStream<'a> {
    pub(super) fn new(stream: &'a mut dyn Stream) -> Self {
        Self(Mutex::new(State {
            stream,
            is_write_pending: false,
            read_ahead: Vec::new(),
            is_at_eof: false,
        }))
    }

    /// Whether the last write or flush had to wait, which means that hyper still has bytes to send.
    pub(super) fn is_write_pending(&self) -> bool {
        lock(&self.0).is_write_pending
    }

    /// Reads ahead to notice a reset, since hyper doesn't read while a request is outstanding.
    /// Returns whether the read failed.
    pub(super) fn poll_for_reset(&self, cx: &mut Context<'_>) -> bool {
        let state = &mut *lock(&self.0);
        if state.is_at_eof || state.read_ahead.len() >= MAX_READ_AHEAD {
            return false;
        }
        let mut space = [MaybeUninit::uninit(); MAX_READ_AHEAD];
        let mut buf = ReadBuf::uninit(&mut space);
        let Poll::Ready(result) = Pin::new(&mut *state.stream).poll_read(cx, &mut buf) else {
            return false;
        };
        state.read_ahead.extend(buf.filled());
        state.is_at_eof = buf.filled().is_empty();
        // hyper may be waiting for these bytes, and no read is pending that would wake the task.
        cx.waker().wake_by_ref();
        result.is_err()
    }

    fn poll_write_op<T>(&self, operation: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<T>) -> Poll<T> {
        let mut state = lock(&self.0);
        let progress = operation(Pin::new(&mut *state.stream));
        state.is_write_pending = progress.is_pending();
        progress
    }
}

impl AsyncRead for &SharedStream<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *lock(&self.0);
        let length = state.read_ahead.len().min(buf.remaining());
        buf.put_slice(state.read_ahead.drain(..length).as_slice());
        if state.is_at_eof || buf.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        // Reading on keeps an upload from moving in pieces of `MAX_READ_AHEAD`.
        match Pin::new(&mut *state.stream).poll_read(cx, buf) {
            Poll::Pending if length > 0 => Poll::Ready(Ok(())),
            progress => progress,
        }
    }
}

impl AsyncWrite for &SharedStream<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_op(|stream| stream.poll_write(cx, data))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_write_op(|stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_write_op(|stream| stream.poll_shutdown(cx))
    }
}
