//! Many channels over one socket, between the processes inside and outside the emulated host.
//!
//! Each channel has its own window, so the socket's reader never waits for a slow consumer.

mod channel;

use std::collections::HashMap;
use std::io::{self, BufReader, BufWriter, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::channel::Channel;
use self::channel::Inbox;
use crate::emulated::{encode_frame, read_frame};

const BUFFER: usize = 64 << 10;

/// What a channel is opened for.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Resolve(String),
    OwnAddresses,
    Dial(SocketAddr),
    /// From outside: a client for this port of the guest.
    Guest(u16),
    /// From outside: a client of the server.
    Client,
}

#[derive(Serialize, Deserialize)]
enum Frame {
    Open(Request),
    /// The request was carried out.
    Answer(Vec<IpAddr>),
    Data(ByteBuf),
    /// This many bytes were consumed.
    Credit(usize),
    /// No more data follows.
    End,
    /// Nothing more is sent or read.
    Close(Option<Fault>),
}

/// An `io::Error` that can be sent.
#[derive(Clone, Serialize, Deserialize)]
enum Fault {
    System(i32),
    Other(String),
}

impl From<&io::Error> for Fault {
    fn from(error: &io::Error) -> Self {
        (error.raw_os_error()).map_or_else(|| Self::Other(error.to_string()), Self::System)
    }
}

impl From<&Fault> for io::Error {
    fn from(fault: &Fault) -> Self {
        match fault {
            Fault::System(number) => Self::from_raw_os_error(*number),
            Fault::Other(text) => Self::other(text.clone()),
        }
    }
}

/// One side numbers its channels oddly, and the other evenly.
pub enum Side {
    Inner,
    Outer,
}

/// Dropping it sends all that was written, and then ends the tunnel.
pub struct Tunnel {
    opener: Opener,
    reader: Option<JoinHandle<()>>,
    writer: Option<JoinHandle<()>>,
}

#[derive(Clone)]
pub struct Opener(Arc<Shared>);

struct Shared {
    /// `None` ends the writer.
    outbox: Sender<Option<(u64, Frame)>>,
    /// `None` once the other side has gone.
    inboxes: Mutex<Option<HashMap<u64, Arc<Inbox>>>>,
    next_id: AtomicU64,
}

impl Tunnel {
    /// `serve` gets the channels that the other side opens, and must not block.
    pub fn start(
        socket: UnixStream,
        side: Side,
        serve: impl Fn(Request, Channel) + Send + 'static,
    ) -> io::Result<Self> {
        let (outbox, frames) = mpsc::channel();
        let opener = Opener(Arc::new(Shared {
            outbox,
            inboxes: Mutex::new(Some(HashMap::new())),
            next_id: AtomicU64::new(side as u64),
        }));
        let (source, router) = (socket.try_clone()?, opener.clone());
        let reader = thread::spawn(move || router.route_all(source, serve));
        let writer = thread::spawn(move || {
            _ = write_all(&frames, &socket);
            _ = socket.shutdown(Shutdown::Write);
        });
        Ok(Self {
            opener,
            reader: Some(reader),
            writer: Some(writer),
        })
    }

    pub fn opener(&self) -> Opener {
        self.opener.clone()
    }

    /// Waits until the other side has gone, and all that it sent is with the channels.
    pub fn wait_for_the_end(mut self) {
        _ = self.reader.take().map(JoinHandle::join);
        // Nobody reads what it may still be writing.
        self.writer = None;
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        _ = self.opener.0.outbox.send(None);
        _ = self.writer.take().map(JoinHandle::join);
    }
}

impl Opener {
    pub fn open(&self, request: Request) -> Channel {
        let id = self.0.next_id.fetch_add(2, Relaxed);
        let channel = self.add(id);
        self.send(id, Frame::Open(request));
        channel
    }

    fn add(&self, id: u64) -> Channel {
        let inbox = Arc::<Inbox>::default();
        match lock(&self.0.inboxes).as_mut() {
            Some(inboxes) => _ = inboxes.insert(id, inbox.clone()),
            None => inbox.receive(cut_off()),
        }
        Channel::new(id, inbox, self.clone())
    }

    fn send(&self, id: u64, frame: Frame) {
        _ = self.0.outbox.send(Some((id, frame)));
    }

    /// Only the first call for a channel counts.
    fn close(&self, id: u64, fault: Option<Fault>) {
        if self.remove(id).is_some() {
            self.send(id, Frame::Close(fault));
        }
    }

    fn remove(&self, id: u64) -> Option<Arc<Inbox>> {
        lock(&self.0.inboxes).as_mut()?.remove(&id)
    }

    fn find(&self, id: u64) -> Option<Arc<Inbox>> {
        lock(&self.0.inboxes).as_ref()?.get(&id).cloned()
    }

    fn route_all(&self, socket: UnixStream, serve: impl Fn(Request, Channel)) {
        let mut socket = BufReader::with_capacity(BUFFER, socket);
        while let Ok((id, frame)) = read_frame(&mut socket) {
            let inbox = match frame {
                Frame::Open(request) => {
                    serve(request, self.add(id));
                    continue;
                }
                Frame::Close(_) => self.remove(id),
                _ => self.find(id),
            };
            if let Some(inbox) = inbox {
                inbox.receive(frame);
            }
        }
        let inboxes = lock(&self.0.inboxes).take().unwrap_or_default();
        inboxes.values().for_each(|inbox| inbox.receive(cut_off()));
    }
}

fn cut_off() -> Frame {
    Frame::Close(Some(Fault::System(libc::ECONNRESET)))
}

fn write_all(frames: &Receiver<Option<(u64, Frame)>>, socket: &UnixStream) -> io::Result<()> {
    let mut socket = BufWriter::with_capacity(BUFFER, socket);
    while let Ok(first) = frames.recv() {
        for frame in [first].into_iter().chain(frames.try_iter()) {
            let Some(frame) = frame else {
                return socket.flush();
            };
            socket.write_all(&encode_frame(&frame)?)?;
        }
        socket.flush()?;
    }
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
