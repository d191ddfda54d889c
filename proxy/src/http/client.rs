//! An HTTP/1 client's stream, shared between hyper and the loop that drives it.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Stream, lock};

/// A reset that comes behind more unread bytes than this shows only when they are read.
const READ_AHEAD: usize = 4096;

/// A reference to it is a stream.
pub(super) struct Client<'a>(Mutex<State<'a>>);

struct State<'a> {
    stream: &'a mut dyn Stream,
    is_behind: bool,
    read_ahead: Vec<u8>,
    has_ended: bool,
}

impl<'a> Client<'a> {
    pub(super) fn new(stream: &'a mut dyn Stream) -> Self {
        Self(Mutex::new(State {
            stream,
            is_behind: false,
            read_ahead: Vec::new(),
            has_ended: false,
        }))
    }

    /// Whether the last write or flush had to wait, so that its writer still holds bytes.
    pub(super) fn is_behind(&self) -> bool {
        lock(&self.0).is_behind
    }

    /// Reads ahead to notice a reset, since hyper doesn't read while a request is outstanding.
    pub(super) fn has_failed(&self, cx: &mut Context<'_>) -> bool {
        let state = &mut *lock(&self.0);
        if state.has_ended || state.read_ahead.len() >= READ_AHEAD {
            return false;
        }
        let mut space = [MaybeUninit::uninit(); READ_AHEAD];
        let mut buf = ReadBuf::uninit(&mut space);
        let Poll::Ready(result) = Pin::new(&mut *state.stream).poll_read(cx, &mut buf) else {
            return false;
        };
        state.read_ahead.extend(buf.filled());
        state.has_ended = buf.filled().is_empty();
        // hyper may be waiting for just this, and no read is pending that would wake the task.
        cx.waker().wake_by_ref();
        result.is_err()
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
        let state = &mut *lock(&self.0);
        let length = state.read_ahead.len().min(buf.remaining());
        buf.put_slice(state.read_ahead.drain(..length).as_slice());
        if state.has_ended || buf.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        // Reading on keeps an upload from moving in pieces of `READ_AHEAD`.
        match Pin::new(&mut *state.stream).poll_read(cx, buf) {
            Poll::Pending if length > 0 => Poll::Ready(Ok(())),
            progress => progress,
        }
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
