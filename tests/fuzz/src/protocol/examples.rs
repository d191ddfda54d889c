//! What an honest guest and worker send.

use serde::Serialize;
use spacelet_devices::LayerMap;
use spacelet_protocol::service::{
    Answer, Bundle, CellFate, Change, Entry, Fate, Spawn, Stat, Surroundings,
};
use spacelet_protocol::{Bytes, Ending, EntryKind, Exit, Language, Reply, encode};

use super::Part;

const FORMS: &str = "2 text/plain\n424 name\nOops";

pub fn seeds() -> Vec<Vec<u8>> {
    let map = LayerMap::of([0..4096, 8192..65_536]);
    let mut seeds = vec![
        (Part::Replies, framed(&replies())),
        (Part::Bundle, FORMS.into()),
        (
            Part::Pieces,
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
    seeds.extend(answers().chunks(4).map(|it| (Part::Answers, framed(it))));
    seeds.extend((0..8).map(|variant| (Part::Event, [&[variant][..], &[1; 16]].concat())));
    Vec::from_iter(
        seeds
            .into_iter()
            .map(|(part, body)| [vec![part as u8, 2], body].concat()),
    )
}

fn framed(messages: &[impl Serialize]) -> Vec<u8> {
    let mut bytes = Vec::new();
    (messages.iter()).for_each(|message| encode(message, &mut bytes).unwrap());
    bytes
}

fn bytes(text: &str) -> Bytes {
    Bytes::from(text.as_bytes())
}

fn replies() -> [Reply; 4] {
    let failed = Reply::Failed {
        errno: 2,
        message: "no \x1b[2J é \u{202e}".into(),
    };
    let exit = Exit {
        ending: Ending::Signal(9),
        out_of_memory: true,
        disk_full: false,
    };
    [
        Reply::Stdout(bytes("42")),
        Reply::InputTaken(9),
        Reply::Exited(exit),
        failed,
    ]
}

fn download(path: &str) -> [Reply; 5] {
    let changed = |path, kind| Reply::Changed {
        path: bytes(path),
        kind,
    };
    [
        changed("a", EntryKind::Folder),
        changed("a/pipe", EntryKind::Other),
        changed(path, EntryKind::File { size: 3 }),
        Reply::Data(bytes("new")),
        Reply::Done,
    ]
}

fn answers() -> Vec<Answer> {
    let surroundings = Surroundings {
        user: "user".into(),
        folder: bytes("/home/user"),
        env: vec![(bytes("A"), bytes("b"))],
    };
    let spawn = Spawn {
        program: bytes("ls"),
        args: vec![bytes("-l")],
        surroundings: surroundings.clone(),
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
    let (id, language) = (1, Language::Python);
    let particulars = [
        Answer::Position(0),
        Answer::File(stat),
        Answer::Process { id, pid: 2, spawn },
        Answer::Context {
            id,
            language,
            surroundings,
            is_alive: true,
        },
    ];
    let entries = [
        Entry::Began(1),
        Entry::Bundle(Bundle::Error, FORMS.len() as u64),
        Entry::Piece(bytes(FORMS)),
        Entry::Finished(CellFate::Died(Fate::Code(1))),
        Entry::Stdout(bytes("42")),
        Entry::Changed(bytes("a"), Change::Created),
        Entry::Exited(Fate::Signal(9)),
    ];
    Vec::from_iter(particulars.into_iter().chain(entries.map(Answer::Entry)))
}
