//! What comes in sockets and files that a worker holds the other end of.

use std::io::Write;
use std::os::unix::net::UnixStream;

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};
use spacelet_machine::vm::capture::Changes;
use spacelet_protocol::CHUNK;
use spacelet_vmm::fuzzing::read_pieces;
use spacelet_worker::link::{read_enclosure, receive};
use spacelet_worker::messages::Event;
use tokio::runtime::{Builder, Runtime};

use crate::rogue::memory_file;
use crate::stored::check_map;

/// What a socket takes with no reader.
const MOST_BUFFERED: usize = 64 << 10;

/// An outbound connection reads as a plain walk over its pieces says.
pub fn pieces(bytes: &[u8]) -> bool {
    thread_local! {
        static RUNTIME: Runtime = Builder::new_current_thread().enable_io().build().unwrap();
    }
    let mut bytes = &bytes[..bytes.len().min(MOST_BUFFERED)];
    let (ours, mut guest) = UnixStream::pair().unwrap();
    guest.write_all(bytes).unwrap();
    drop(guest);
    let read = RUNTIME.with(|runtime| runtime.block_on(read_pieces(ours.into())));

    // The name runs from the port to the end of the piece in which the port ends.
    let (mut all, mut name_end, mut is_whole) = (Vec::new(), None, false);
    while let Some(header) = bytes.split_off(..4) {
        let length = u32::from_le_bytes(header.try_into().unwrap()) as usize;
        if length == 0 || length > CHUNK {
            is_whole = length == 0;
            break;
        }
        name_end = name_end.or(Some(all.len() + length).filter(|&end| end >= 2));
        all.extend(bytes.split_off(..length.min(bytes.len())).unwrap());
    }
    let expected = name_end
        .filter(|&end| end <= all.len().min(255))
        .map(|end| {
            let name = String::from_utf8_lossy(&all[2..end]).into_owned();
            let port = u16::from_be_bytes([all[0], all[1]]);
            ((name, port), all[end..].to_vec(), is_whole)
        });
    assert_eq!(read.ok(), expected);
    expected.is_some()
}

pub fn event(bytes: &[u8]) -> bool {
    let pass = |bytes: &[u8]| {
        let (kind, flags) = (
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        );
        let (ours, worker) = socketpair(AddressFamily::UNIX, kind, flags, None).unwrap();
        send(
            &worker,
            &bytes[..bytes.len().min(MOST_BUFFERED)],
            SendFlags::empty(),
        )
        .unwrap();
        let (event, _) = receive::<Event>(&ours).ok()??;
        postcard::to_stdvec(&event).ok()
    };
    pass(bytes)
        .inspect(|again| assert_eq!(pass(again).as_ref(), Some(again)))
        .is_some()
}

pub fn changes(bytes: &[u8]) -> bool {
    read_enclosure(&memory_file(bytes)).is_ok_and(|changes: Changes| {
        [changes.growth, changes.memory, changes.disk].map(check_map) == [true; 3]
    })
}
