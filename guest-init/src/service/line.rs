//! One stream from the host: calls in, answers out.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use spacelet_protocol::service::{Answer, Call};
use spacelet_protocol::{FrameReader, encode};

use super::waiting::wait;
use crate::error::{Context, Error, Result};

const ANSWER: &str = "answer the host";

pub struct Line {
    socket: File,
    incoming: FrameReader,
}

impl Line {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket: socket.into(),
            incoming: FrameReader::default(),
        }
    }

    /// Another thread's means to go on answering.
    pub fn duplicate(&self) -> Result<Self> {
        let socket = self.socket.try_clone().context(ANSWER)?;
        Ok(Self::new(socket.into()))
    }

    pub fn receive(&mut self) -> Result<Call> {
        let call = self.incoming.read(&self.socket);
        call.map_err(|error| match error.kind() {
            ErrorKind::InvalidData => Error::new("carry out the call", Errno::NOSYS)
                .because("this sandbox was started by an older release"),
            _ => Error::new("hear from the host", error),
        })
    }

    pub fn send(&self, answer: &Answer) -> Result<()> {
        let mut frame = Vec::new();
        encode(answer, &mut frame).context(ANSWER)?;
        self.send_frames(&frame)
    }

    pub fn send_frames(&self, frames: &[u8]) -> Result<()> {
        (&self.socket).write_all(frames).context(ANSWER)
    }

    /// Waits for `events` on `fd`, unless the host hangs up first.
    pub fn wait_for(&self, fd: BorrowedFd<'_>, events: PollFlags) -> Result<()> {
        let hang_up = (self.socket.as_fd(), PollFlags::IN);
        match wait([Some(hang_up), Some((fd, events))], None) {
            [true, _] => Err(Error::new(ANSWER, Errno::PIPE)),
            [false, _] => Ok(()),
        }
    }
}
