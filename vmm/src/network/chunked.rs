//! One outbound connection of a guest. It is chunked on the wire, and a plain byte stream to the
//! proxy.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};
use spacelet_protocol::{CHUNK_HEADER, MAX_CHUNK, chunk_header, chunk_length};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::async_fd;

/// A port, and the longest name that DNS allows.
const MAX_DESTINATION_BYTES: usize = 2 + 253;

/// Dropping it before `shutdown` resets the guest's connection.
///
/// Each system call passes `DONTWAIT`, since the worker shares the socket and can change its mode.
pub(crate) struct ChunkedStream {
    socket: AsyncFd<OwnedFd>,
    incoming: Position,
    outgoing: Position,
}

/// How far one direction is through its current chunk.
#[derive(Default)]
struct Position {
    header: [u8; CHUNK_HEADER],
    header_done: usize,
    body_left: usize,
}

impl Position {
    fn has_ended(&self) -> bool {
        self.header_done == CHUNK_HEADER && self.header == chunk_header(0)
    }

    fn advance_body(&mut self, count: usize) {
        self.body_left -= count;
        if self.body_left == 0 {
            self.header_done = 0;
        }
    }
}

impl ChunkedStream {
    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            socket: async_fd::register(socket)?,
            incoming: Position::default(),
            outgoing: Position::default(),
        })
    }

    /// Reads the first chunk: a host's name, which is untrusted text, and a port.
    pub(crate) async fn destination(&mut self) -> io::Result<(String, u16)> {
        let port = self.read_u16().await?;
        if self.incoming.body_left > MAX_DESTINATION_BYTES - 2 {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut name = vec![0; self.incoming.body_left];
        self.read_exact(&mut name).await?;
        Ok((String::from_utf8_lossy(&name).into(), port))
    }

    /// Sends the rest of the current header and some of `body`. Returns how much of `body` went.
    fn poll_send(&mut self, context: &mut Context<'_>, body: &[u8]) -> Poll<io::Result<usize>> {
        let position = &mut self.outgoing;
        loop {
            let header = &position.header[position.header_done..];
            let parts = [IoSlice::new(header), IoSlice::new(body)];
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let send = |socket: &AsyncFd<_>| {
                Ok(sendmsg(
                    socket,
                    &parts,
                    &mut SendAncillaryBuffer::default(),
                    flags,
                )?)
            };
            let Ok(sent) = ready!(self.socket.poll_write_ready(context))?.try_io(send) else {
                continue;
            };
            let sent = sent?;
            let header_sent = sent.min(header.len());
            position.header_done += header_sent;
            if sent > header_sent || (body.is_empty() && position.header_done == CHUNK_HEADER) {
                return Poll::Ready(Ok(sent - header_sent));
            }
        }
    }
}

/// Reads at least one byte. The end of the socket is a reset, since a clean end is an empty chunk.
fn poll_receive(
    socket: &AsyncFd<OwnedFd>,
    context: &mut Context<'_>,
    buffer: &mut [u8],
) -> Poll<io::Result<usize>> {
    loop {
        let receive = |socket: &AsyncFd<_>| Ok(recv(socket, &mut *buffer, RecvFlags::DONTWAIT)?.0);
        match ready!(socket.poll_read_ready(context))?.try_io(receive) {
            Ok(Ok(0)) => return Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
            Ok(result) => return Poll::Ready(result),
            Err(_would_block) => {}
        }
    }
}

impl AsyncRead for ChunkedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            socket, incoming, ..
        } = self.get_mut();
        while incoming.header_done < CHUNK_HEADER {
            incoming.header_done += ready!(poll_receive(
                socket,
                context,
                &mut incoming.header[incoming.header_done..]
            ))?;
            if incoming.header_done == CHUNK_HEADER {
                incoming.body_left = chunk_length(incoming.header)?;
            }
        }
        if incoming.has_ended() || buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        // Nothing is left only after a refused length, which must not be taken for a clean end.
        let wanted @ 1.. = incoming.body_left.min(buffer.remaining()) else {
            return Poll::Ready(Err(ErrorKind::InvalidData.into()));
        };
        let count = ready!(poll_receive(
            socket,
            context,
            buffer.initialize_unfilled_to(wanted)
        ))?;
        buffer.advance(count);
        incoming.advance_body(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ChunkedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        if this.outgoing.has_ended() {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        if this.outgoing.header_done == 0 {
            this.outgoing.body_left = bytes.len().min(MAX_CHUNK);
            this.outgoing.header = chunk_header(this.outgoing.body_left);
        }
        let count =
            ready!(this.poll_send(context, &bytes[..bytes.len().min(this.outgoing.body_left)]))?;
        this.outgoing.advance_body(count);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.outgoing.header_done == 0 {
            this.outgoing = Position::default();
        }
        match &this.outgoing {
            position if position.has_ended() => Poll::Ready(Ok(())),
            position if position.body_left > 0 => Poll::Ready(Err(ErrorKind::WriteZero.into())),
            _ => this.poll_send(context, &[]).map_ok(drop),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use tokio::io::AsyncWriteExt;

    use super::*;

    fn from_guest(bytes: &[u8]) -> ChunkedStream {
        let (ours, mut guest) = UnixStream::pair().unwrap();
        guest.write_all(bytes).unwrap();
        ChunkedStream::new(ours.into()).unwrap()
    }

    #[tokio::test]
    async fn only_an_empty_chunk_is_a_clean_end() {
        let whole = b"\x08\0\0\0\x01\xbba.test\x02\0\0\0hi\0\0\0\0";
        for length in 0..=whole.len() {
            let mut stream = from_guest(&whole[..length]);
            let mut body = String::new();
            let read = async {
                assert_eq!(stream.destination().await?, ("a.test".into(), 443));
                stream.read_to_string(&mut body).await
            };
            let expected = if length == whole.len() {
                Ok(2)
            } else {
                Err(ErrorKind::ConnectionReset)
            };
            assert_eq!(read.await.map_err(|error| error.kind()), expected);
        }
    }

    #[tokio::test]
    async fn overlong_chunks_and_destinations_are_refused() {
        for bytes in [b"\x01\0\x01\0xx", b"\0\x01\0\0xx"] {
            let error = from_guest(bytes).destination().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    }

    #[tokio::test]
    async fn partial_writes_lose_nothing() {
        let (one, other) = UnixStream::pair().unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(&one, 1).unwrap();
        let [mut writer, mut reader] =
            [one, other].map(|end| ChunkedStream::new(end.into()).unwrap());
        let sent = Vec::from_iter((0..=250).cycle().take(500_000));
        let mut seen = Vec::new();
        let write = async {
            writer.write_all(&sent).await?;
            writer.shutdown().await?;
            writer.shutdown().await
        };
        tokio::try_join!(write, reader.read_to_end(&mut seen)).unwrap();
        assert!(seen == sent);
    }
}
