//! One byte stream of a multiplexer, for async and for blocking callers.

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_executor::block_on;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::connection::{Connection, Outgoing};
use super::state::{ChannelState, Frame, WireError};
use crate::frame::check_length;

/// A byte stream in both directions, with half-closes and resets as in TCP.
///
/// As with a socket, what was written is still delivered after the channel is dropped.
pub struct Channel {
    id: u64,
    state: Arc<ChannelState>,
    connection: Arc<Connection>,
    resets_on_drop: bool,
}

impl Channel {
    pub(super) fn register(connection: &Arc<Connection>, id: u64) -> Self {
        Self {
            id,
            state: connection.add_channel(id),
            connection: connection.clone(),
            resets_on_drop: false,
        }
    }

    /// Makes a drop without a shutdown a reset, so that a cut upload can't pass for a whole one.
    pub fn reset_unless_shut_down(mut self) -> Self {
        self.resets_on_drop = true;
        self
    }

    /// Closes the channel. The peer gets `cause` once it has read all earlier bytes.
    pub fn reset(self, cause: &io::Error) {
        self.connection.close_channel(self.id, Some(cause.into()));
    }

    /// Completes when the peer has closed or reset the channel. A half-close doesn't count.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + use<> {
        let state = self.state.clone();
        async move { _ = state.closed.wait().await }
    }

    /// Reads one message that the peer made with [`encode_frame`](crate::encode_frame).
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut body = vec![0; check_length(self.read_u32_le().await? as usize)?];
        self.read_exact(&mut body).await?;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }

    /// The same channel, for threads that block.
    pub fn into_blocking(self) -> BlockingChannel {
        BlockingChannel(Arc::new(self))
    }

    fn poll_receive(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(credit) = ready!(self.state.poll_read(context, buffer))? {
            self.connection.send(self.id, Frame::Credit(credit));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_send(&self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let count = ready!(self.state.poll_reserve(context, bytes.len()))?;
        self.connection.enqueue(Outgoing::Data(
            self.id,
            bytes[..count].to_vec(),
            self.state.clone(),
        ));
        Poll::Ready(Ok(count))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let reset = WireError::Errno(libc::ECONNRESET);
        self.connection
            .close_channel(self.id, self.resets_on_drop.then_some(reset));
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_receive(context, buffer)
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.resets_on_drop = false;
        self.connection.send(self.id, Frame::End);
        Poll::Ready(Ok(()))
    }
}

/// A [`Channel`] with blocking reads and writes. One clone may read while another writes.
#[derive(Clone)]
pub struct BlockingChannel(Arc<Channel>);

impl BlockingChannel {
    /// Tells the peer that no more data follows.
    pub(crate) fn shutdown(&self) {
        self.0.connection.send(self.0.id, Frame::End);
    }

    /// Closes the channel without waiting for the other clones to be dropped.
    pub(crate) fn close(&self) {
        self.0.connection.close_channel(self.0.id, None);
    }

    /// Lets the peer send `bytes` more, even if nothing is read here.
    pub(crate) fn grow_window(&self, bytes: usize) {
        self.0.state.add_room(bytes);
        self.0.connection.send(self.0.id, Frame::Credit(bytes));
    }
}

impl Read for BlockingChannel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut buffer = ReadBuf::new(buffer);
        block_on(poll_fn(|context| self.0.poll_receive(context, &mut buffer)))?;
        Ok(buffer.filled().len())
    }
}

impl Write for BlockingChannel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        block_on(poll_fn(|context| self.0.poll_send(context, bytes)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
