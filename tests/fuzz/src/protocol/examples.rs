//! What an honest guest and worker send.

use serde::Serialize;
use spacelet_devices::LayerMap;
use spacelet_protocol::control::{self, EntryKind, Exit};
use spacelet_protocol::service::{
    self, BundleKind, CellStatus, Environment, FileChange, JournalEntry, Spawn, Stat,
};
use spacelet_protocol::{Bytes, Failure, Language, RunStatus, encode};

use super::Part;

const FORMS: &str = "2 text/plain\n424 name\nOops";

pub fn seeds() -> Vec<Vec<u8>> {
    let map = LayerMap::from_ranges([0..4096, 8192..65_536]);
    let mut seeds = vec![
        (Part::Control, framed(&control_responses())),
        (Part::Bundle, FORMS.into()),
        (
            Part::Chunks,
            b"\x08\0\0\0\x01\xbba.test\x02\0\0\0hi\0\0\0\0".into(),
        ),
        (Part::Changes, postcard::to_stdvec(&[&map; 3]).unwrap()),
    ];
    let paths = [
        "a/b/c",
        "a/.git/x",
        "up/victim",
        "link",
        "../victim",
        "/victim",
    ];
    seeds.extend(paths.map(|path| (Part::Download, framed(&download(path)))));
    seeds.extend(
        service_responses()
            .chunks(4)
            .map(|responses| (Part::Service, framed(responses))),
    );
    seeds.extend((0..8).map(|variant| (Part::Event, [&[variant][..], &[1; 16]].concat())));
    Vec::from_iter(
        seeds
            .into_iter()
            .map(|(part, body)| [vec![part as u8, 2], body].concat()),
    )
}

fn framed(messages: &[impl Serialize]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for message in messages {
        encode(message, &mut bytes).unwrap();
    }
    bytes
}

fn bytes(text: &str) -> Bytes {
    Bytes::from(text.as_bytes())
}

fn control_responses() -> [control::Response; 4] {
    let failed = control::Response::Failed(Failure {
        errno: 2,
        message: "no \x1b[2J é \u{202e}".into(),
    });
    let exit = Exit {
        status: RunStatus::Signal(9),
        out_of_memory: true,
        disk_full: false,
    };
    [
        control::Response::Stdout(bytes("42")),
        control::Response::InputTaken(9),
        control::Response::Exited(exit),
        failed,
    ]
}

fn download(path: &str) -> [control::Response; 5] {
    let changed = |path, kind| control::Response::Changed {
        path: bytes(path),
        kind,
    };
    [
        changed("a", EntryKind::Folder),
        changed("a/pipe", EntryKind::Other),
        changed(path, EntryKind::File { size: 3 }),
        control::Response::Data(bytes("new")),
        control::Response::Done,
    ]
}

fn service_responses() -> Vec<service::Response> {
    let environment = Environment {
        user: "user".into(),
        folder: bytes("/home/user"),
        env: vec![(bytes("A"), bytes("b"))],
    };
    let spawn = Spawn {
        program: bytes("ls"),
        args: vec![bytes("-l")],
        environment: environment.clone(),
        has_input: false,
        terminal: None,
        timeout_millis: Some(1000),
        label: None,
    };
    let stat = Stat {
        path: bytes("/a"),
        mode: 0o120_777,
        size: 1,
        owner: "user".into(),
        group: "user".into(),
        modified: (i64::MAX, u32::MAX),
        link: Some(bytes("b")),
    };
    let id = 1;
    let language = Language::Python;
    let descriptions = [
        service::Response::Position(0),
        service::Response::File(stat),
        service::Response::Xattrs(vec![(bytes("user.a"), bytes("b"))]),
        service::Response::Process { id, pid: 2, spawn },
        service::Response::Context {
            id,
            language,
            environment,
            is_alive: true,
        },
    ];
    let entries = [
        JournalEntry::Began(1),
        JournalEntry::Bundle(BundleKind::Error, FORMS.len() as u64),
        JournalEntry::BundleData(bytes(FORMS)),
        JournalEntry::Finished(CellStatus::Died(RunStatus::Code(1))),
        JournalEntry::Stdout(bytes("42")),
        JournalEntry::Changed(bytes("a"), FileChange::Created),
        JournalEntry::Exited(RunStatus::Signal(9)),
    ];
    Vec::from_iter(
        descriptions
            .into_iter()
            .chain(entries.map(service::Response::Entry)),
    )
}
