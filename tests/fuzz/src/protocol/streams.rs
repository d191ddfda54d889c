//! The sockets and files that a worker writes to.

use std::io::Write;
use std::os::unix::net::UnixStream;

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};
use spacelet_machine::vm::capture::Changes;
use spacelet_protocol::MAX_CHUNK;
use spacelet_vmm::fuzzing::read_chunked;
use spacelet_worker::ipc::{Encode, Encoder, read_value, receive};
use spacelet_worker::messages::Event;
use tokio::runtime::{Builder, Runtime};

use crate::hostile::memory_file;
use crate::stored::check_map;

/// How many bytes a socket buffers with no reader.
const MAX_BUFFERED: usize = 64 << 10;

/// An outbound connection gives the same bytes as a simple parser of its chunks.
pub fn chunks(bytes: &[u8]) -> bool {
    thread_local! {
        static RUNTIME: Runtime = Builder::new_current_thread().enable_io().build().unwrap();
    }
    let mut bytes = &bytes[..bytes.len().min(MAX_BUFFERED)];
    let (ours, mut guest) = UnixStream::pair().unwrap();
    guest.write_all(bytes).unwrap();
    drop(guest);
    let read = RUNTIME.with(|runtime| runtime.block_on(read_chunked(ours.into())));

    // The name runs from the port to the end of the chunk in which the port ends.
    let mut all = Vec::new();
    let mut name_end = None;
    let mut is_whole = false;
    while let Some(header) = bytes.split_off(..4) {
        let length = u32::from_le_bytes(header.try_into().unwrap()) as usize;
        if length == 0 || length > MAX_CHUNK {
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
    let round_trip = |bytes: &[u8]| {
        let kind = SocketType::SEQPACKET;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, worker) = socketpair(AddressFamily::UNIX, kind, flags, None).unwrap();
        send(
            &worker,
            &bytes[..bytes.len().min(MAX_BUFFERED)],
            SendFlags::empty(),
        )
        .unwrap();
        let event = receive::<Event>(&ours).ok()??;
        let mut encoder = Encoder::default();
        event.encode(&mut encoder).ok()?;
        Some(encoder.bytes)
    };
    round_trip(bytes)
        .inspect(|again| assert_eq!(round_trip(again).as_ref(), Some(again)))
        .is_some()
}

pub fn changes(bytes: &[u8]) -> bool {
    read_value(&memory_file(bytes)).is_ok_and(|changes: Changes| {
        [changes.zero_fill, changes.memory, changes.disk].map(check_map) == [true; 3]
    })
}
