//! Keeps what a server said before it left, such as a 413 during an upload.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Stream;

/// Holds a failed write's error back until all has been read, and gives it in place of the end.
/// Writes are discarded meanwhile, since a client may not read before it has sent everything.
pub(crate) struct Draining {
    stream: Box<dyn Stream>,
    failure: Option<io::ErrorKind>,
    has_ended: bool,
}

impl Draining {
    pub(crate) fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            failure: None,
            has_ended: false,
        }
    }

    fn send<T>(
        &mut self,
        discarded: T,
        step: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let failure = match self.failure {
            Some(failure) => failure,
            None => match ready!(step(Pin::new(&mut *self.stream))) {
                Ok(done) => return Poll::Ready(Ok(done)),
                Err(error) => *self.failure.insert(error.kind()),
            },
        };
        Poll::Ready(match self.has_ended {
            true => Err(failure.into()),
            false => Ok(discarded),
        })
    }
}

impl AsyncRead for Draining {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.has_ended |= room > 0 && buf.remaining() == room;
        Poll::Ready(match self.failure {
            Some(failure) if self.has_ended => Err(failure.into()),
            _ => Ok(()),
        })
    }
}

impl AsyncWrite for Draining {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.send(data.len(), |stream| stream.poll_write(cx, data))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send((), |stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send((), |stream| stream.poll_shutdown(cx))
    }
}
