//! Keeps a response that a server sent before it disconnected, such as a 413 during an upload.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Stream;

/// Defers a write error until all of the stream has been read, then returns it in place of EOF.
/// Writes are discarded meanwhile, since a client may not read before it has sent everything.
pub(crate) struct DeferredWriteError {
    stream: Box<dyn Stream>,
    write_error: Option<io::ErrorKind>,
    is_at_eof: bool,
}

impl DeferredWriteError {
    pub(crate) fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            write_error: None,
            is_at_eof: false,
        }
    }

    /// Runs a write, flush or shutdown. `discarded` is its result while an error is deferred.
    fn poll_write_op<T>(
        &mut self,
        discarded: T,
        operation: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let write_error = match self.write_error {
            Some(write_error) => write_error,
            None => match ready!(operation(Pin::new(&mut *self.stream))) {
                Ok(done) => return Poll::Ready(Ok(done)),
                Err(error) => *self.write_error.insert(error.kind()),
            },
        };
        if self.is_at_eof {
            return Poll::Ready(Err(write_error.into()));
        }
        Poll::Ready(Ok(discarded))
    }
}

impl AsyncRead for DeferredWriteError {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let capacity = buf.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.is_at_eof |= capacity > 0 && buf.remaining() == capacity;
        Poll::Ready(match self.write_error {
            Some(write_error) if self.is_at_eof => Err(write_error.into()),
            _ => Ok(()),
        })
    }
}

impl AsyncWrite for DeferredWriteError {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_op(data.len(), |stream| stream.poll_write(cx, data))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_write_op((), |stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_write_op((), |stream| stream.poll_shutdown(cx))
    }
}
