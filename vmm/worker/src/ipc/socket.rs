//! Sends and receives messages on a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recv, recvmsg,
    sendmsg, socketpair,
};

use super::codec::{Decode, Decoder, Encode, Encoder};

/// A request for a worker may carry two full stacks of layers.
pub(super) const MAX_DESCRIPTORS: usize = 64;

/// A value that can be received from a [`MessageSocket`].
pub trait Message: Decode {
    /// The most bytes that the receiver accepts.
    const MAX_BYTES: usize;
}

/// One end of a `SOCK_SEQPACKET` pair.
#[derive(Debug)]
pub struct MessageSocket(pub OwnedFd);

impl MessageSocket {
    pub(crate) fn pair(flags: SocketFlags) -> io::Result<(Self, Self)> {
        let (one, other) = socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            flags | SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    pub(crate) fn send(&self, message: &impl Encode) -> io::Result<()> {
        let mut parts = Encoder::default();
        message.encode(&mut parts)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let rights = SendAncillaryMessage::ScmRights(&parts.descriptors);
        if !parts.descriptors.is_empty() && !control.push(rights) {
            return Err(io::Error::other("too many files for one message"));
        }
        let body = [IoSlice::new(&parts.bytes)];
        retry_on_intr(|| sendmsg(&self.0, &body, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }
}

/// The next message, or `None` once the other end has closed. A refused message is consumed, and
/// its descriptors are closed.
pub fn receive<M: Message>(socket: &OwnedFd) -> io::Result<Option<M>> {
    // Most messages are tiny, and zeroing a buffer for the longest costs more than this peek.
    let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
    let (_, length) = retry_receive(|| recv(socket, &mut [0u8; 0], peek))?;
    let mut bytes = vec![0; length.min(M::MAX_BYTES)];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_receive(|| {
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if received.bytes == 0 {
        return Ok(None);
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(io::Error::other("a message is too long"));
    }
    let mut decoder = Decoder {
        bytes: &bytes[..received.bytes],
        descriptors: descriptors.into_iter(),
        lost_descriptors: received.flags.contains(ReturnFlags::CTRUNC),
    };
    let message = M::decode(&mut decoder)?;
    if decoder.descriptors.next().is_some() {
        return Err(io::Error::other("a message has too many descriptors"));
    }
    Ok(Some(message))
}

fn retry_receive<T>(mut receive: impl FnMut() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    loop {
        match receive() {
            // A peer that closed with a message unread causes one ECONNRESET, which comes before
            // the messages that the peer sent.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            result => return result,
        }
    }
}

/// Waits for `file` to be ready, or fails with `TimedOut`.
pub fn wait_for(file: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<()> {
    let ready = retry_on_intr(|| {
        let timeout = deadline.saturating_duration_since(Instant::now());
        poll(
            &mut [PollFd::new(&file, events)],
            timeout.try_into().ok().as_ref(),
        )
    })?;
    if ready == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(())
}
