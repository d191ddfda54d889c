//! Sends messages with descriptors over a Unix socket, and longer values in files.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recv, recvmsg,
    sendmsg, socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_error::During;

/// An order for a worker may carry two full stacks of layers.
const MAX_FILES: usize = 64;
/// Room for some eight million extents.
const MAX_ENCLOSURE: u64 = 32 << 20;

/// A value that can be sent over a [`Link`].
pub trait Message: Serialize + DeserializeOwned {
    /// The most bytes that the receiver accepts.
    const LIMIT: usize;
}

/// One end of a `SOCK_SEQPACKET` pair.
#[derive(Debug)]
pub struct Link(pub OwnedFd);

impl Link {
    pub(crate) fn send(&self, message: &impl Message, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(io::Error::other("too many files for one message"));
        }
        let body = [IoSlice::new(&bytes)];
        retry_on_intr(|| sendmsg(&self.0, &body, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub(crate) fn receive<M: Message>(&self) -> io::Result<Option<(M, Vec<OwnedFd>)>> {
        receive(&self.0)
    }
}

/// The next message and its files, or `None` once the other end has closed.
pub fn receive<M: Message>(socket: &OwnedFd) -> io::Result<Option<(M, Vec<OwnedFd>)>> {
    // Most messages are tiny, and clearing room for the longest would cost more than the rest.
    let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
    let (_, length) = patiently(|| recv(socket, &mut [0u8; 0], peek))?;
    let mut bytes = vec![0; length.min(M::LIMIT)];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = patiently(|| {
        let mut body = [IoSliceMut::new(&mut bytes)];
        recvmsg(socket, &mut body, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    if received.bytes == 0 {
        return Ok(None);
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(io::Error::other("a message is too long"));
    }
    let message = postcard::from_bytes(&bytes[..received.bytes]).map_err(io::Error::other)?;
    Ok(Some((message, files)))
}

fn patiently<T>(mut receive: impl FnMut() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    loop {
        match receive() {
            // A peer that closed with a message unread causes one reset, ahead of its own.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            result => return result,
        }
    }
}

pub(crate) fn link_pair(flags: SocketFlags) -> io::Result<(Link, Link)> {
    let (one, other) = socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | flags,
        None,
    )?;
    Ok((Link(one), Link(other)))
}

/// Waits for `file` to be ready, or fails with `TimedOut`.
pub fn wait_for(file: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<()> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match poll(
            &mut [PollFd::new(&file, events)],
            left.try_into().ok().as_ref(),
        ) {
            Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
            Ok(_) => return Ok(()),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Fills an empty file with what may be too long for a message.
pub(crate) fn write_enclosure(value: &impl Serialize, mut file: &File) -> io::Result<()> {
    file.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)
}

/// Reads a value that came in a file rather than in a message.
pub fn read_enclosure<T: DeserializeOwned>(file: &File) -> io::Result<T> {
    let length = file.metadata()?.len();
    if length > MAX_ENCLOSURE {
        return Err(io::Error::other("a map of changes is too long"));
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

pub(crate) fn next_file(files: &mut impl Iterator<Item = File>) -> spacelet_error::Result<File> {
    files.next().ok_or(Errno::MFILE).during("receive a file")
}
