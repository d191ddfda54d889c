//! The frames of the multiplexer, and the buffers and flow control of one channel.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::io::ReadBuf;
use tokio::sync::SetOnce;

/// Each is sent after its channel's id.
#[derive(Serialize, Deserialize)]
pub enum Frame {
    /// Opens the channel, for this encoded request.
    Open(ByteBuf),
    Data(ByteBuf),
    /// The receiver has room for this many more bytes.
    Credit(usize),
    /// A half-close: the sender sends no more data.
    End,
    /// The sender neither sends nor reads any more. With an error, this is a reset.
    Close(Option<WireError>),
}

/// An `io::Error` that can be serialized.
#[derive(Serialize, Deserialize)]
pub enum WireError {
    Errno(i32),
    Other(String),
}

impl From<&io::Error> for WireError {
    fn from(error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(number) => Self::Errno(number),
            None => Self::Other(error.to_string()),
        }
    }
}

impl From<&WireError> for io::Error {
    fn from(error: &WireError) -> Self {
        match error {
            WireError::Errno(number) => Self::from_raw_os_error(*number),
            WireError::Other(text) => Self::other(text.clone()),
        }
    }
}

/// Shared by a channel's owner and the connection's two threads.
pub struct ChannelState {
    window: usize,
    buffers: Mutex<Buffers>,
    /// Set once the peer has closed the channel, with the error if it reset it.
    pub closed: SetOnce<Option<WireError>>,
}

#[derive(Default)]
struct Buffers {
    received: VecDeque<u8>,
    /// How much more than the window `received` may hold.
    extra_room: usize,
    /// Bytes that the owner has read, for which the peer has had no credit yet.
    uncredited: usize,
    peer_has_ended: bool,
    /// How many more bytes the peer has room for.
    send_credit: usize,
    /// Bytes that wait for the connection's writer. The peer can forge credit, but not this.
    queued: usize,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl ChannelState {
    pub fn new(window: usize) -> Self {
        Self {
            window,
            buffers: Mutex::new(Buffers {
                send_credit: window,
                ..Buffers::default()
            }),
            closed: SetOnce::new(),
        }
    }

    /// Applies a frame from the peer.
    pub fn receive(&self, frame: Frame) {
        let mut buffers = self.lock();
        let room = self.window + buffers.extra_room - buffers.received.len();
        match frame {
            Frame::Data(bytes) if bytes.len() <= room => buffers.received.extend(bytes.as_slice()),
            Frame::Credit(count) => buffers.send_credit = buffers.send_credit.saturating_add(count),
            Frame::End => buffers.peer_has_ended = true,
            Frame::Close(error) => _ = self.closed.set(error),
            Frame::Data(_) | Frame::Open(_) => {
                _ = self.closed.set(Some(WireError::Errno(libc::EPROTO)));
            }
        }
        let wakers = [buffers.reader.take(), buffers.writer.take()];
        drop(buffers);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    /// Moves received bytes into `buffer`. Returns the credit to send to the peer, if any is due.
    pub fn poll_read(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<Option<usize>>> {
        let mut buffers = self.lock();
        if buffers.received.is_empty() && !buffers.peer_has_ended {
            match self.closed.get() {
                Some(Some(error)) => return Poll::Ready(Err(error.into())),
                Some(None) => {}
                None => {
                    buffers.reader = Some(context.waker().clone());
                    return Poll::Pending;
                }
            }
        }
        let (front, _) = buffers.received.as_slices();
        let count = front.len().min(buffer.remaining());
        buffer.put_slice(&front[..count]);
        buffers.received.drain(..count);
        buffers.uncredited += count;
        let is_due = buffers.uncredited >= self.window / 4;
        Poll::Ready(Ok(is_due.then(|| mem::take(&mut buffers.uncredited))))
    }

    /// Takes room to send up to `wanted` bytes, and returns how many.
    pub fn poll_reserve(
        &self,
        context: &mut Context<'_>,
        wanted: usize,
    ) -> Poll<io::Result<usize>> {
        let mut buffers = self.lock();
        match self.closed.get() {
            Some(Some(error)) => return Poll::Ready(Err(error.into())),
            Some(None) => return Poll::Ready(Err(ErrorKind::BrokenPipe.into())),
            None => {}
        }
        let room = buffers.send_credit.min(self.window - buffers.queued);
        if room == 0 {
            buffers.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        let count = wanted.min(room);
        buffers.send_credit -= count;
        buffers.queued += count;
        Poll::Ready(Ok(count))
    }

    /// Records that the connection's writer has taken `count` reserved bytes.
    pub fn note_dequeued(&self, count: usize) {
        let mut buffers = self.lock();
        buffers.queued -= count;
        if let Some(writer) = buffers.writer.take() {
            writer.wake();
        }
    }

    pub fn add_room(&self, bytes: usize) {
        self.lock().extra_room += bytes;
    }

    fn lock(&self) -> MutexGuard<'_, Buffers> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
