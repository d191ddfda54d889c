//! A vsock stream to the host that carries framed messages.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use spacelet_protocol::{FrameReader, Response, control, encode, service};

use crate::error::{Context, Error, Result};
use crate::poll::{Interest, readable, wait_any};

const SEND_ACTION: &str = "answer the host";

pub type ControlConnection = Connection<control::Response>;
pub type ServiceConnection = Connection<service::Response>;

/// Sends responses of the type `R`, and receives the requests of the same half of the protocol.
pub struct Connection<R: Response> {
    socket: File,
    incoming: FrameReader,
    /// Messages that arrived during an earlier operation. They are received first.
    postponed: VecDeque<R::Request>,
    outgoing: Vec<u8>,
    /// How many bytes of `outgoing` have been sent.
    sent: usize,
}

impl<R: Response> Connection<R> {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket: socket.into(),
            incoming: FrameReader::default(),
            postponed: VecDeque::new(),
            outgoing: Vec::new(),
            sent: 0,
        }
    }

    /// A second handle on the socket, with empty buffers, for another thread to send on.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self::new(
            self.socket.try_clone().context(SEND_ACTION)?.into(),
        ))
    }

    /// Waits for the next message.
    pub fn receive(&mut self) -> Result<R::Request> {
        match self.postponed.pop_front() {
            Some(message) => Ok(message),
            None => self.incoming.read(&self.socket).map_err(receive_error),
        }
    }

    /// The next message, if it has been read from the socket already.
    pub fn receive_buffered(&mut self) -> Result<Option<R::Request>> {
        match self.postponed.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.incoming.take().map_err(receive_error),
        }
    }

    /// Reads once. Call it when the socket is readable and no message is buffered.
    pub fn fill_buffer(&mut self) -> Result<()> {
        if self.incoming.fill(&self.socket).map_err(receive_error)? == 0 {
            return Err(receive_error(ErrorKind::UnexpectedEof.into()));
        }
        Ok(())
    }

    /// Makes `messages` the next to be received.
    pub fn put_back(&mut self, messages: Vec<R::Request>) {
        for message in messages.into_iter().rev() {
            self.postponed.push_front(message);
        }
    }

    /// Adds a message to the send queue.
    pub fn queue(&mut self, message: &R) -> Result<()> {
        encode(message, &mut self.outgoing).context(SEND_ACTION)
    }

    pub fn has_queued(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Sends the queue and then `message`, blocking until the host has room.
    pub fn send(&mut self, message: &R) -> Result<()> {
        self.queue(message)?;
        self.flush(SendFlags::empty())
    }

    /// Sends bytes that are framed already. The queue must be empty.
    pub fn send_frames(&mut self, frames: &[u8]) -> Result<()> {
        self.socket.write_all(frames).context(SEND_ACTION)
    }

    /// Sends as much of the queue as the host has room for, without blocking.
    pub fn try_flush(&mut self) -> Result<()> {
        self.flush(SendFlags::DONTWAIT)
    }

    /// Waits until `interest` is ready. Fails if the host hangs up or sends anything first.
    pub fn wait_for(&self, interest: Interest<'_>) -> Result<()> {
        let [hung_up, _] = wait_any([readable(&self.socket), interest], None);
        if hung_up {
            return Err(Error::new(SEND_ACTION, Errno::PIPE));
        }
        Ok(())
    }

    fn flush(&mut self, flags: SendFlags) -> Result<()> {
        while self.sent < self.outgoing.len() {
            match send(&self.socket, &self.outgoing[self.sent..], flags) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::INTR) => {}
                Err(error) => return Err(Error::new(SEND_ACTION, error)),
            }
        }
        self.outgoing.clear();
        self.sent = 0;
        Ok(())
    }
}

impl<R: Response> AsFd for Connection<R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A message that can't be decoded was added to the protocol after this guest-init was built.
fn receive_error(error: io::Error) -> Error {
    if error.kind() == ErrorKind::InvalidData {
        Error::new("carry out the call", Errno::NOSYS)
            .because("this sandbox was started by an older release")
    } else {
        Error::new("hear from the host", error)
    }
}
