//! One stream to the host: requests in, replies out.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use spacelet_protocol::{FrameReader, Reply, Request, encode};

pub struct Connection {
    socket: File,
    incoming: FrameReader,
    /// Requests that arrived during an earlier operation, and wait for their turn.
    postponed: VecDeque<Request>,
    outgoing: Vec<u8>,
    sent: usize,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket: socket.into(),
            incoming: FrameReader::default(),
            postponed: VecDeque::new(),
            outgoing: Vec::new(),
            sent: 0,
        }
    }

    /// Waits for the next request.
    pub fn receive(&mut self) -> io::Result<Request> {
        match self.postponed.pop_front() {
            Some(request) => Ok(request),
            None => self.incoming.read(&self.socket),
        }
    }

    /// The next request, if it has been read already.
    pub fn take(&mut self) -> io::Result<Option<Request>> {
        match self.postponed.pop_front() {
            Some(request) => Ok(Some(request)),
            None => self.incoming.take(),
        }
    }

    /// Reads once, when the socket is readable and [`take`](Self::take) has no more.
    pub fn fill(&mut self) -> io::Result<()> {
        match self.incoming.fill(&self.socket)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    /// Makes `requests` the next to be received.
    pub fn put_back(&mut self, requests: Vec<Request>) {
        for request in requests.into_iter().rev() {
            self.postponed.push_front(request);
        }
    }

    /// Adds a reply to those that are yet to be sent.
    pub fn queue(&mut self, reply: &Reply) -> io::Result<()> {
        encode(reply, &mut self.outgoing)
    }

    pub fn has_queued(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Sends all that is queued and then `reply`, waiting for the host if need be.
    pub fn send(&mut self, reply: &Reply) -> io::Result<()> {
        self.queue(reply)?;
        self.flush(SendFlags::empty())
    }

    /// Sends as much of the queue as the host has room for.
    pub fn send_some(&mut self) -> io::Result<()> {
        self.flush(SendFlags::DONTWAIT)
    }

    fn flush(&mut self, flags: SendFlags) -> io::Result<()> {
        while self.sent < self.outgoing.len() {
            match send(&self.socket, &self.outgoing[self.sent..], flags) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.outgoing.clear();
        self.sent = 0;
        Ok(())
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
