//! Sends well-formed and malformed messages over a socket pair.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::net::SocketFlags;
use spacelet_machine::memory::memory_file;

use super::codec::{BestEffort, Decode, Decoder, Encode, Encoder, message};
use super::socket::{MAX_DESCRIPTORS, Message, MessageSocket, receive};

message! {
    struct Files<F> {
        first: F,
        optional: Option<F>,
        rest: Vec<F>,
    }
}

message! {
    enum Request<F> {
        Ping,
        Open { name: String, files: Files<F> },
        Connect { stream: BestEffort<F> },
    }
}

impl Message for Request {
    const MAX_BYTES: usize = 16;
}

/// Any bytes with any descriptors, as a faulty peer could send them.
struct Raw<'a>(&'a [u8], &'a [BorrowedFd<'a>]);

impl Encode for Raw<'_> {
    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> io::Result<()> {
        encoder.bytes.extend(self.0);
        encoder.descriptors.extend(self.1);
        Ok(())
    }
}

/// `Request::Open` with an empty name and only its `first` file.
const OPEN_ONE: &[u8] = &[1, 0, 0, 0];
/// `Request::Connect` with a stream.
const CONNECT: &[u8] = &[2, 1];

fn pass(message: &impl Encode) -> io::Result<Request> {
    let (sender, receiver) = MessageSocket::pair(SocketFlags::empty())?;
    sender.send(message)?;
    Ok(receive(&receiver.0)?.unwrap())
}

#[track_caller]
fn refusal(message: &impl Encode) -> String {
    pass(message).unwrap_err().to_string()
}

fn first_byte(file: &File) -> u8 {
    let mut byte = [0];
    file.read_exact_at(&mut byte, 0).unwrap();
    byte[0]
}

#[test]
fn each_descriptor_arrives_in_its_field() {
    let sent = [0, 1, 2, 3].map(|byte| memory_file(&[byte]).unwrap());
    for optional in [None, Some(1)] {
        let request = Request::Open {
            name: "disk".into(),
            files: Files {
                first: sent[0].as_fd(),
                optional: optional.map(|index| sent[usize::from(index)].as_fd()),
                rest: vec![sent[2].as_fd(), sent[3].as_fd()],
            },
        };
        let Request::Open { name, files } = pass(&request).unwrap() else {
            panic!("another variant arrived");
        };
        assert_eq!(name, "disk");
        assert_eq!(first_byte(&files.first), 0);
        assert_eq!(files.optional.as_ref().map(first_byte), optional);
        assert_eq!(Vec::from_iter(files.rest.iter().map(first_byte)), [2, 3]);
    }
}

#[test]
fn missing_doubled_and_leftover_descriptors_are_refused() {
    let file = memory_file(&[]).unwrap();
    let fd = file.as_fd();
    assert!(pass(&Raw(OPEN_ONE, &[fd])).is_ok());
    for missing in [Raw(OPEN_ONE, &[]), Raw(CONNECT, &[])] {
        assert_eq!(refusal(&missing), "a message lacks a descriptor");
    }
    for extra in [Raw(OPEN_ONE, &[fd, fd]), Raw(&[0], &[fd])] {
        assert_eq!(refusal(&extra), "a message has too many descriptors");
    }
}

#[test]
fn a_huge_length_allocates_nothing() {
    let file = memory_file(&[]).unwrap();
    let bytes = [&[1, 0, 0][..], &[0xff; 8], &[0x7f]].concat();
    let refusal = refusal(&Raw(&bytes, &[file.as_fd()]));
    assert_eq!(refusal, "a message lacks a descriptor");
}

#[test]
fn sizes_and_variants_are_bounded() {
    let file = memory_file(&[]).unwrap();
    assert_eq!(refusal(&Raw(&[0; 17], &[])), "a message is too long");
    let too_many = Raw(&[0], &[file.as_fd(); 2 * MAX_DESCRIPTORS]);
    assert_eq!(refusal(&too_many), "too many files for one message");
    assert!(pass(&Raw(&[3], &[])).is_err());
}

#[test]
fn a_refused_message_is_consumed_and_its_descriptors_are_closed() {
    let (sender, receiver) = MessageSocket::pair(SocketFlags::empty()).unwrap();
    let (reader, mut writer) = io::pipe().unwrap();
    sender.send(&Raw(&[0], &[reader.as_fd()])).unwrap();
    sender.send(&Request::<File>::Ping).unwrap();
    drop(reader);
    assert!(receive::<Request>(&receiver.0).is_err());
    assert!(matches!(receive(&receiver.0), Ok(Some(Request::Ping))));
    // A fork by another test may hold the reader for a moment. The write then blocks until it ends.
    let error = writer.write_all(&[0; 2 << 20]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
    drop(sender);
    assert!(matches!(receive::<Request>(&receiver.0), Ok(None)));
}

#[test]
fn only_a_best_effort_descriptor_may_be_dropped_by_the_kernel() {
    let decode = |bytes| {
        Request::<File>::decode(&mut Decoder {
            bytes,
            descriptors: Vec::new().into_iter(),
            lost_descriptors: true,
        })
    };
    let error = decode(OPEN_ONE).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EMFILE));
    assert!(matches!(
        decode(CONNECT),
        Ok(Request::Connect {
            stream: BestEffort(None)
        })
    ));
}
