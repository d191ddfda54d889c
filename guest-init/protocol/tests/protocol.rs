//! The control connection's bytes on the wire. Saved sandboxes depend on them, so these cases may
//! only be added to.

use std::fmt::Debug;
use std::io::{self, Read};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_protocol::control::{EntryKind, Exit, Request, Response, Run, Source};
use spacelet_protocol::{
    Bytes, Daemon, Failure, FrameReader, Language, MAX_FRAME, RunStatus, Settings, encode,
};

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

#[track_caller]
fn golden<T: Serialize + DeserializeOwned + PartialEq + Debug>(message: T, body: &[u8]) {
    let mut encoded = Vec::new();
    encode(&message, &mut encoded).unwrap();
    assert_eq!(encoded, frame(body));
    assert_eq!(
        FrameReader::default().read::<T>(&encoded[..]).unwrap(),
        message
    );
}

#[test]
fn requests_keep_their_bytes() {
    golden(Request::WarmUp, b"\x00");
    let resume = Request::Resume {
        entropy: [7; 32],
        unix_nanos: 300,
    };
    golden(resume, &[&b"\x01"[..], &[7; 32], b"\xac\x02"].concat());
    golden(Request::Input(Bytes::from("hi")), b"\x03\x02hi");
    golden(Request::InputEnd, b"\x04");
    golden(Request::Signal(15), b"\x05\x1e");
    golden(Request::Kill, b"\x06");
    let write = Request::WriteFile {
        path: Bytes::from("p"),
        mode: 0o644,
        modified: -1,
    };
    golden(write, b"\x07\x01p\xa4\x03\x01");
    golden(Request::Data(Bytes::from([0xff])), b"\x08\x01\xff");
    golden(Request::DataEnd, b"\x09");
    golden(Request::DataAbort, b"\x0a");
    golden(Request::MakeFolder(Bytes::from("p")), b"\x0b\x01p");
    golden(Request::MarkFiles, b"\x0c");
    golden(Request::SendChanges, b"\x0d");
    golden(Request::TrustCertificate(Bytes::from("c")), b"\x0e\x01c");
    golden(Request::Freeze { sync: true }, b"\x0f\x01");
    golden(Request::Thaw, b"\x10");
    let wake = Request::ResumeCopy {
        entropy: [7; 32],
        unix_nanos: 300,
        id: "i".into(),
    };
    golden(wake, &[&b"\x11"[..], &[7; 32], b"\xac\x02\x01i"].concat());
    golden(
        Request::ApplySettings(Settings::default()),
        b"\x12\0\0\0\0\0\0",
    );
    golden(Request::SendLayer, b"\x13");
    golden(Source::Executable(Bytes::from("x")), b"\x02\x01x");
}

#[test]
fn a_templates_settings_keep_their_bytes() {
    let settings = Settings {
        env: vec![("K".into(), "V".into())],
        user: Some("u".into()),
        folder: Some("/f".into()),
        python_imports: vec!["p".into()],
        node_imports: vec!["n".into()],
        service: Some(Daemon {
            command: "c".into(),
            port: Some(80),
            ready: Some("r".into()),
        }),
    };
    let file = b"SPLTSETS\x01\0\0\0\x01\x01K\x01V\x01\x01u\x01\x02/f\x01\x01p\x01\x01n\x01\x01c\x01P\x01\x01r";
    assert_eq!(settings.to_file(), file);
    assert_eq!(Settings::from_file(file), Some(settings));
    assert_eq!(Settings::from_file(&file[..file.len() - 1]), None);
}

#[test]
fn runs_keep_their_bytes() {
    let run = |language, source| {
        Request::Run(Run {
            language,
            source,
            args: vec![Bytes::from("x")],
            env: vec![(Bytes::from("K"), Bytes::from("V"))],
            has_input: true,
        })
    };
    let file = Source::File(Bytes::from("s"));
    let code = Source::Code(Bytes::from("s"));
    for (request, start) in [
        (run(Language::Python, file), b"\x02\x00\x00"),
        (run(Language::JavaScript, code.clone()), b"\x02\x01\x01"),
        (run(Language::Bash, code), b"\x02\x02\x01"),
    ] {
        golden(
            request,
            &[&start[..], b"\x01s\x01\x01x\x01\x01K\x01V\x01"].concat(),
        );
    }
}

#[test]
fn responses_keep_their_bytes() {
    golden(Response::Booted { version: 1 }, b"\x00\x01");
    golden(Response::Done, b"\x01");
    golden(
        Response::Failed(Failure {
            errno: 28,
            message: "no".into(),
        }),
        b"\x02\x38\x02no",
    );
    golden(Response::Stdout(Bytes::from("o")), b"\x03\x01o");
    golden(Response::Stderr(Bytes::from("e")), b"\x04\x01e");
    golden(Response::InputTaken(65_536), b"\x05\x80\x80\x04");
    let exited = |status, out_of_memory, disk_full| {
        Response::Exited(Exit {
            status,
            out_of_memory,
            disk_full,
        })
    };
    golden(
        exited(RunStatus::Code(200), false, true),
        b"\x06\x00\xc8\x00\x01",
    );
    golden(
        exited(RunStatus::Signal(9), true, false),
        b"\x06\x01\x09\x01\x00",
    );
    let changed = |kind| Response::Changed {
        path: Bytes::from("p"),
        kind,
    };
    golden(changed(EntryKind::Folder), b"\x07\x01p\x00");
    golden(changed(EntryKind::File { size: 5 }), b"\x07\x01p\x01\x05");
    golden(changed(EntryKind::Other), b"\x07\x01p\x02");
    golden(Response::Data(Bytes::new()), b"\x08\x00");
    golden(Response::PeakMemory(300), b"\x09\xac\x02");
}

fn error_kind(stream: &[u8]) -> io::ErrorKind {
    FrameReader::default()
        .read::<Response>(stream)
        .unwrap_err()
        .kind()
}

#[test]
fn bad_frames_are_refused() {
    let too_long = (MAX_FRAME as u32 + 1).to_le_bytes();
    assert_eq!(error_kind(&too_long), io::ErrorKind::InvalidData);
    assert_eq!(error_kind(&frame(b"")), io::ErrorKind::InvalidData);
    assert_eq!(error_kind(&frame(b"\x7f")), io::ErrorKind::InvalidData);
    assert_eq!(
        error_kind(&frame(b"\x03\xff\xff\xff\xff\x0f")),
        io::ErrorKind::InvalidData
    );
    assert_eq!(
        error_kind(&frame(b"\x03\x01o")[..6]),
        io::ErrorKind::UnexpectedEof
    );
}

#[test]
fn the_longest_frame_passes_and_a_longer_one_writes_nothing() {
    // The variant and the length take four bytes.
    let data = |length| Response::Data(Bytes::from(vec![1; length]));
    let mut stream = Vec::new();
    encode(&data(MAX_FRAME - 4), &mut stream).unwrap();
    assert!(encode(&data(MAX_FRAME - 3), &mut stream).is_err());
    assert_eq!(stream.len(), 4 + MAX_FRAME);
    assert_eq!(
        FrameReader::default()
            .read::<Response>(&stream[..])
            .unwrap(),
        data(MAX_FRAME - 4)
    );
}

/// Yields a stream in pieces of the given sizes.
struct SplitReader<'a, I>(&'a [u8], I);

impl<I: Iterator<Item = usize>> Read for SplitReader<'_, I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.1.next().unwrap().min(buffer.len());
        self.0.read(&mut buffer[..size])
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn messages_survive_any_splitting(
        chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..3000), 0..8),
        sizes in prop::collection::vec(prop_oneof![1..6_usize, 1..5000_usize], 1..8),
    ) {
        let responses: Vec<_> = chunks.into_iter().map(|chunk| Response::Stdout(chunk.into())).collect();
        let mut stream = Vec::new();
        for response in &responses {
            encode(response, &mut stream).unwrap();
        }
        let mut source = SplitReader(&stream, sizes.into_iter().cycle());
        let mut reader = FrameReader::default();
        for response in responses {
            prop_assert_eq!(reader.read::<Response>(&mut source).unwrap(), response);
        }
        prop_assert_eq!(reader.fill(&mut source).unwrap(), 0);
    }
}
