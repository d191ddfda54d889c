//! Stream wrappers that change reads and pass writes through.

use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, join, split};

use crate::Stream;

/// Yields bytes that were already read from a stream, then the rest of the stream.
pub(crate) fn with_prefix(
    prefix: impl AsRef<[u8]> + Send + Unpin,
    stream: &mut dyn Stream,
) -> impl Stream {
    let (reader, writer) = split(stream);
    join(Cursor::new(prefix).chain(reader), writer)
}

/// Treats the end of a TLS stream without `close_notify` as a normal end, as curl, Python and Node
/// do. Many peers end that way, and HTTP's own framing shows most truncation.
pub(crate) struct AllowUncleanEof<S>(pub S);

impl<S: Stream> AsyncRead for AllowUncleanEof<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0)
            .poll_read(cx, buf)
            .map(|result| match result {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                other => other,
            })
    }
}

impl<S: Stream> AsyncWrite for AllowUncleanEof<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
