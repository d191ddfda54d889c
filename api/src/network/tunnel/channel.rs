//! One request in the tunnel, and the byte stream that may follow it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::SetOnce;

use super::{Fault, Frame, Opener, lock};
use crate::network::relay::End;

/// How many bytes may be under way in each direction.
const WINDOW: usize = 256 << 10;

/// As with a socket, what was written is still delivered after it is dropped.
pub struct Channel {
    id: u64,
    inbox: Arc<Inbox>,
    tunnel: Opener,
    /// Bytes that were read, of which the sender doesn't know yet.
    consumed: usize,
    /// Whether dropping it now would reset it.
    must_shut_down: bool,
}

/// All that the other side has said on one channel.
#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<State>,
    closed: SetOnce<Option<Fault>>,
}

#[derive(Default)]
struct State {
    answer: Option<Vec<IpAddr>>,
    bytes: VecDeque<u8>,
    has_ended: bool,
    /// Bytes that we sent, and that are not yet consumed.
    under_way: usize,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Inbox {
    pub(super) fn receive(&self, frame: Frame) {
        let mut state = lock(&self.state);
        match frame {
            Frame::Answer(addresses) => state.answer = Some(addresses),
            Frame::Data(bytes) if state.bytes.len() + bytes.len() <= WINDOW => {
                state.bytes.extend(bytes.as_slice());
            }
            Frame::Credit(count) => state.under_way = state.under_way.saturating_sub(count),
            Frame::End => state.has_ended = true,
            Frame::Close(fault) => _ = self.closed.set(fault),
            Frame::Data(_) | Frame::Open(_) => {
                _ = self.closed.set(Some(Fault::System(libc::EPROTO)));
            }
        }
        let wakers = [state.reader.take(), state.writer.take()];
        drop(state);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    /// Why the other side takes nothing more, if so.
    fn refusal(&self) -> Option<io::Error> {
        let fault = self.closed.get()?.as_ref();
        Some(fault.map_or(ErrorKind::BrokenPipe.into(), Into::into))
    }
}

impl Channel {
    pub(super) fn new(id: u64, inbox: Arc<Inbox>, tunnel: Opener) -> Self {
        Self {
            id,
            inbox,
            tunnel,
            consumed: 0,
            must_shut_down: false,
        }
    }

    /// Makes a drop without a shutdown a reset, so that a cut upload can't pass for a whole one.
    pub fn reset_unless_shut_down(mut self) -> Self {
        self.must_shut_down = true;
        self
    }

    pub fn answer(&self, addresses: Vec<IpAddr>) {
        self.tunnel.send(self.id, Frame::Answer(addresses));
    }

    /// Waits for the other side's [`answer`](Self::answer), or for its error.
    pub async fn answered(&self) -> io::Result<Vec<IpAddr>> {
        poll_fn(|context| {
            let mut state = lock(&self.inbox.state);
            state.reader = Some(context.waker().clone());
            let outcome = (state.answer.take().map(Ok)).or_else(|| self.inbox.refusal().map(Err));
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl End for Channel {
    fn reset(self, cause: &io::Error) {
        self.tunnel.close(self.id, Some(cause.into()));
    }

    fn abandoned(&self) -> impl Future<Output = ()> + Send + 'static {
        let inbox = self.inbox.clone();
        async move { _ = inbox.closed.wait().await }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let fault = self
            .must_shut_down
            .then_some(Fault::System(libc::ECONNRESET));
        self.tunnel.close(self.id, fault);
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let mut state = lock(&this.inbox.state);
        if state.bytes.is_empty() {
            return match (state.has_ended, this.inbox.closed.get()) {
                (true, _) | (_, Some(None)) => Poll::Ready(Ok(())),
                (_, Some(Some(fault))) => Poll::Ready(Err(fault.into())),
                (_, None) => {
                    state.reader = Some(context.waker().clone());
                    Poll::Pending
                }
            };
        }
        let (front, _) = state.bytes.as_slices();
        let count = front.len().min(buffer.remaining());
        buffer.put_slice(&front[..count]);
        state.bytes.drain(..count);
        this.consumed += count;
        if this.consumed >= WINDOW / 4 {
            let credit = Frame::Credit(mem::take(&mut this.consumed));
            this.tunnel.send(this.id, credit);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut state = lock(&self.inbox.state);
        if let Some(error) = self.inbox.refusal() {
            return Poll::Ready(Err(error));
        }
        if state.under_way == WINDOW {
            state.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        let count = bytes.len().min(WINDOW - state.under_way);
        state.under_way += count;
        let data = Frame::Data(bytes[..count].to_vec().into());
        self.tunnel.send(self.id, data);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.must_shut_down = false;
        self.tunnel.send(self.id, Frame::End);
        Poll::Ready(Ok(()))
    }
}
