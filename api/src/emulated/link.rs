//! Byte streams over the one port, the same on both sides.
//!
//! Each stream has its own window, so the port's reader never waits for a slow consumer, and
//! Ctrl-C gets past a stalled output.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use serde_bytes::ByteBuf;

use super::wire::{CHUNK, Flow, Message, StreamId, encode_frame, out_of_turn};
use crate::output::Blocking;

/// How many chunks of one stream may be under way.
const WINDOW: usize = 16;
/// Chunks that hold the largest pipe that an ordinary user can make.
const PIPEFUL: usize = (1 << 20) / CHUNK + 2;

/// The sending half of the port.
#[derive(Clone)]
pub struct Link(Arc<Mutex<File>>);

impl Link {
    pub fn new(port: File) -> Self {
        Self(Arc::new(Mutex::new(port)))
    }

    pub fn send(&self, message: &Message) -> io::Result<()> {
        let frame = encode_frame(message)?;
        let mut port = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        port.write_all(&frame)
    }

    pub fn send_content(&self, mut file: File) -> io::Result<()> {
        loop {
            let chunk = read_chunk(&mut file)?;
            let last = chunk.is_empty();
            self.send(&Message::Content(chunk))?;
            if last {
                return Ok(());
            }
        }
    }
}

pub fn receive_content(port: &mut impl Read, mut file: &File) -> io::Result<()> {
    loop {
        match Message::read(port)? {
            Message::Content(chunk) if chunk.is_empty() => return Ok(()),
            Message::Content(chunk) => file.write_all(&chunk)?,
            _ => return Err(out_of_turn()),
        }
    }
}

/// Hands each arriving [`Flow`] to its stream.
#[derive(Default)]
pub struct Router {
    credits: HashMap<StreamId, Credits>,
    queues: HashMap<StreamId, SyncSender<ByteBuf>>,
}

impl Router {
    pub fn outgoing(&mut self, id: StreamId, link: &Link) -> (Outgoing, Credits) {
        let (sender, permits) = mpsc::channel();
        let credits = Credits(sender);
        credits.grant(WINDOW);
        self.credits.insert(id, credits.clone());
        let link = link.clone();
        (Outgoing { id, link, permits }, credits)
    }

    pub fn incoming(&mut self, id: StreamId, link: &Link) -> Incoming {
        let (sender, queue) = mpsc::sync_channel(WINDOW + PIPEFUL);
        self.queues.insert(id, sender);
        let link = link.clone();
        Incoming { id, link, queue }
    }

    pub fn both_ways(&mut self, id: StreamId, link: &Link) -> BothWays {
        BothWays(self.incoming(id, link), self.outgoing(id, link).0)
    }

    /// What arrives for a stream that has ended is dropped.
    pub fn route(&mut self, id: StreamId, flow: Flow) {
        match (flow, self.queues.get(&id), self.credits.get(&id)) {
            (Flow::Data(chunk), Some(queue), _) => _ = queue.send(chunk),
            (Flow::End, ..) => _ = self.queues.remove(&id),
            (Flow::Credit, _, Some(credits)) => credits.grant(1),
            (Flow::Closed, _, Some(credits)) => _ = credits.0.send(Permit::Stop),
            _ => {}
        }
    }
}

enum Permit {
    Send,
    Stop,
}

/// Widens the window of one [`Outgoing`].
#[derive(Clone)]
pub struct Credits(Sender<Permit>);

impl Credits {
    /// Lets out what a command that has ended left in its pipe, even if the reader is stalled.
    pub fn flush(&self) {
        self.grant(PIPEFUL);
    }

    fn grant(&self, chunks: usize) {
        for _ in 0..chunks {
            _ = self.0.send(Permit::Send);
        }
    }
}

pub struct Outgoing {
    id: StreamId,
    link: Link,
    permits: Receiver<Permit>,
}

impl Outgoing {
    /// Sends `source` until it ends or fails, or the other side closes.
    pub fn pump(self, mut source: impl Read) -> io::Result<()> {
        let mut window = 0;
        while self.take_permit(&mut window) {
            match read_chunk(&mut source) {
                Ok(chunk) if !chunk.is_empty() => self.send(Flow::Data(chunk))?,
                _ => break,
            }
        }
        self.send(Flow::End)
    }

    /// Looks at all permits that wait, so that a stop overtakes unused ones.
    fn take_permit(&self, window: &mut usize) -> bool {
        let awaited = (*window == 0).then(|| self.permits.recv().unwrap_or(Permit::Stop));
        for permit in awaited.into_iter().chain(self.permits.try_iter()) {
            match permit {
                Permit::Send => *window += 1,
                Permit::Stop => return false,
            }
        }
        *window -= 1;
        true
    }

    fn send(&self, flow: Flow) -> io::Result<()> {
        self.link.send(&Message::Stream(self.id, flow))
    }
}

pub struct Incoming {
    id: StreamId,
    link: Link,
    queue: Receiver<ByteBuf>,
}

impl Incoming {
    /// Writes the stream to `sink`. A reader that goes away is no error: the sender is told.
    pub fn pump(self, sink: File) -> io::Result<()> {
        // The machine may be gone by now, and what it sent must still be written.
        let reply = |flow| _ = self.link.send(&Message::Stream(self.id, flow));
        for chunk in &self.queue {
            if let Err(error) = Blocking(&sink).write_all(&chunk) {
                reply(Flow::Closed);
                return match error.kind() {
                    ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
                    _ => Err(error),
                };
            }
            reply(Flow::Credit);
        }
        Ok(())
    }
}

pub struct BothWays(Incoming, Outgoing);

impl BothWays {
    /// Returns once all that `socket` had to say is sent. The other direction ends by itself.
    pub fn pump(self, socket: UnixStream) -> io::Result<()> {
        let Self(incoming, outgoing) = self;
        let (sink, closer) = (socket.try_clone()?, socket.try_clone()?);
        thread::spawn(move || {
            _ = incoming.pump(OwnedFd::from(sink).into());
            closer.shutdown(Shutdown::Write)
        });
        outgoing.pump(socket)
    }
}

fn read_chunk(source: &mut impl Read) -> io::Result<ByteBuf> {
    let mut chunk = vec![0; CHUNK];
    loop {
        match source.read(&mut chunk) {
            Ok(count) => {
                chunk.truncate(count);
                return Ok(chunk.into());
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
