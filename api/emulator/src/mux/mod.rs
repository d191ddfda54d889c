//! Carries many byte streams, called channels, over one connection.
//!
//! Each channel has its own flow-control window, so the thread that reads the connection never
//! waits for a slow consumer. The peer is not trusted: a channel buffers no more than its window
//! in either direction, whatever the peer sends.
//!
//! yamux would not do, because its reader can't tell a reset from the end of a stream, and a cut
//! transfer must not pass for a complete one.

mod channel;
mod connection;
mod state;

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::{iter, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::channel::{BlockingChannel, Channel};
use self::connection::{Connection, Outgoing};
use self::state::Frame;
use crate::frame::{read_frame, write_frame};

const BUFFER_BYTES: usize = 64 << 10;

/// Which end of a connection this is. One end gives its channels even ids, and the other odd ones.
pub enum Side {
    /// On the emulated host.
    Inner,
    /// On the real machine.
    Outer,
}

/// One end of a connection that carries channels. Either end can open them.
#[derive(Clone)]
pub struct Multiplexer {
    connection: Arc<Connection>,
    next_id: Arc<AtomicU64>,
}

impl Multiplexer {
    /// Starts a thread that reads `source` and one that writes `sink`.
    ///
    /// `window` is how many bytes of a channel may be in flight each way, and must be the same at
    /// both ends. `accept` gets each channel that the peer opens, and must not block. A request
    /// that isn't a valid `Request` ends the connection.
    pub fn start<Request: DeserializeOwned>(
        source: impl Read + Send + 'static,
        sink: impl Write + Send + 'static,
        side: Side,
        window: usize,
        accept: impl Fn(Request, Channel) + Send + 'static,
    ) -> Self {
        let (outbox, outgoing) = mpsc::channel();
        let connection = Arc::new(Connection::new(outbox, window));
        let multiplexer = Self {
            connection: connection.clone(),
            next_id: Arc::new(AtomicU64::new(side as u64)),
        };
        thread::spawn(move || write_frames(&outgoing, sink));
        thread::spawn(move || {
            _ = read_frames(&connection, source, accept);
            connection.disconnect();
        });
        multiplexer
    }

    /// Opens a channel without waiting for the peer, whose `accept` is called with `request`.
    pub fn open(&self, request: &impl Serialize) -> io::Result<Channel> {
        let request = postcard::to_stdvec(request).map_err(io::Error::other)?;
        let id = self.next_id.fetch_add(2, Ordering::Relaxed);
        let channel = Channel::register(&self.connection, id);
        self.connection.send(id, Frame::Open(request.into()));
        Ok(channel)
    }

    /// Blocks until all that the channels have taken so far is written to the connection.
    pub fn flush(&self) {
        let (sender, flushed) = mpsc::channel();
        self.connection.enqueue(Outgoing::Flush(sender));
        _ = flushed.recv();
    }

    /// Blocks until the peer has gone, and all that it sent has reached the channels.
    pub fn wait_for_disconnect(&self) {
        futures_executor::block_on(self.connection.disconnected.wait());
    }
}

fn read_frames<Request: DeserializeOwned>(
    connection: &Arc<Connection>,
    source: impl Read,
    accept: impl Fn(Request, Channel),
) -> io::Result<()> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    loop {
        match read_frame(&mut source)? {
            (id, Frame::Open(request)) => {
                let request = postcard::from_bytes(&request).map_err(io::Error::other)?;
                accept(request, Channel::register(connection, id));
            }
            (id, frame) => connection.deliver(id, frame),
        }
    }
}

fn write_frames(outgoing: &mpsc::Receiver<Outgoing>, sink: impl Write) -> io::Result<()> {
    let mut sink = BufWriter::with_capacity(BUFFER_BYTES, sink);
    for first in outgoing {
        for item in iter::once(first).chain(outgoing.try_iter()) {
            match item {
                Outgoing::Control(id, frame) => write_frame(&mut sink, &(id, frame))?,
                Outgoing::Data(id, bytes, state) => {
                    state.note_dequeued(bytes.len());
                    write_frame(&mut sink, &(id, Frame::Data(bytes.into())))?;
                }
                Outgoing::Flush(_dropped_when_done) => sink.flush()?,
            }
        }
        sink.flush()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::pin::Pin;
    use std::task::{Context, Poll, Waker};
    use std::time::Duration;

    use tokio::io::AsyncWrite;

    use super::*;

    const WINDOW: usize = 1024;

    /// A multiplexer with one open channel, whose id is 1, and the socket of a peer that the test plays.
    fn with_raw_peer() -> (Multiplexer, Channel, UnixStream) {
        let (socket, peer) = UnixStream::pair().unwrap();
        let source = socket.try_clone().unwrap();
        let multiplexer = Multiplexer::start(source, socket, Side::Outer, WINDOW, |(), _| {});
        let channel = multiplexer.open(&()).unwrap();
        (multiplexer, channel, peer)
    }

    fn send_data(peer: &UnixStream, length: usize) {
        write_frame(peer, &(1_u64, Frame::Data(vec![7; length].into()))).unwrap();
    }

    #[test]
    fn data_beyond_the_window_resets_the_channel() {
        let (multiplexer, channel, peer) = with_raw_peer();
        let mut channel = channel.into_blocking();
        channel.grow_window(10);
        for length in [WINDOW, 10, 1] {
            send_data(&peer, length);
        }
        drop(peer);
        multiplexer.wait_for_disconnect();
        let mut received = Vec::new();
        let error = channel.read_to_end(&mut received).unwrap_err();
        assert_eq!(received.len(), WINDOW + 10);
        assert_eq!(error.raw_os_error(), Some(libc::EPROTO));
    }

    #[test]
    fn credit_from_a_peer_that_reads_nothing_does_not_fill_memory() {
        let (_multiplexer, mut channel, peer) = with_raw_peer();
        write_frame(&peer, &(1_u64, Frame::Credit(usize::MAX))).unwrap();
        let mut context = Context::from_waker(Waker::noop());
        let mut accepted = 0;
        let mut idle_polls = 0;
        while idle_polls < 100 {
            if let Poll::Ready(count) =
                Pin::new(&mut channel).poll_write(&mut context, &[0; WINDOW])
            {
                accepted += count.unwrap();
                idle_polls = 0;
            } else {
                idle_polls += 1;
                thread::sleep(Duration::from_millis(1));
            }
            assert!(accepted < 64 << 20);
        }
    }
}
