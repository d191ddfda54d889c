//! A guest's requests on a mount. The server runs with no jail, so its own checks must hold.

use std::fs::{self, File, Permissions};
use std::io::{BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use spacelet_mount::Root;
use spacelet_protocol::mount::{
    Header, Hello, MAX_STATE_MESSAGE, REPLY_HEADER_BYTES, new_request, notice, read_message,
    request,
};

use crate::choices::{Choices, random_seeds};
use crate::{Harness, scratch_folder};

/// Nothing outside the folder is read or changed, nothing in it becomes a device or gains a set-id
/// bit, and a read-only folder stays as it is.
pub const MOUNT: Harness = Harness {
    check,
    seeds: random_seeds,
    heap: 4 << 20,
};

const SECRET: &[u8] = b"what lies outside";
const NAMES: [&str; 12] = [
    "file",
    "folder",
    "link",
    "link-to-secret",
    "new",
    "secret",
    "..",
    ".",
    "",
    "../outside",
    "../outside/secret",
    "link/secret",
];
/// The root, and the first ids of nodes and of handles.
const IDS: [u64; 8] = [1, 1, 1, 2, 2, 3, 4, 5];
const MODES: [u64; 7] = [0o100644, 0o106755, 0o20666, 0o60666, 0o10644, 0o46777, 0];
const SIZES: [u64; 5] = [0, 1, 4096, 1 << 20, i64::MAX as u64];
const OPEN_FLAGS: [u64; 6] = [0, 1, 2, 0o1002, 0o2001, 0o302];

/// A field of a request: its usual values and its width, or a name.
#[derive(Clone, Copy)]
enum Field {
    Number(&'static [u64], usize),
    Name,
}

const ID: Field = Field::Number(&IDS, 8);
const SIZE: Field = Field::Number(&SIZES, 8);
const LENGTH: Field = Field::Number(&[4096, 1, 4], 4);
const MODE: Field = Field::Number(&MODES, 4);
const OPEN: Field = Field::Number(&OPEN_FLAGS, 4);
const SMALL: Field = Field::Number(&[0, 1, 2, 4], 4);
const ZERO: Field = Field::Number(&[0], 4);
const WIDE: Field = Field::Number(&[0], 8);
const CHANGES: Field = Field::Number(&[0x1, 0x8, 0x48, 0x30, 0x1b7], 4);
const NAME: Field = Field::Name;

/// The opcode and the fields of each request, as in Linux's `fuse.h`.
#[rustfmt::skip]
const REQUESTS: [(i32, &[Field]); 27] = [
    (1, &[NAME]),
    (1, &[NAME]),
    (1, &[NAME]),
    (2, &[ID]),
    (3, &[SMALL, ZERO, ID]),
    (4, &[CHANGES, ZERO, ID, SIZE, WIDE, SIZE, SIZE, SIZE, ZERO, ZERO, ZERO, MODE, ZERO, ZERO, ZERO, ZERO]),
    (5, &[]),
    (6, &[NAME, NAME]),
    (8, &[MODE, SMALL, ZERO, ZERO, NAME]),
    (9, &[MODE, ZERO, NAME]),
    (10, &[NAME]),
    (11, &[NAME]),
    (13, &[ID, NAME]),
    (14, &[OPEN, ZERO]),
    (15, &[ID, SIZE, LENGTH, ZERO, WIDE, OPEN, ZERO]),
    (16, &[ID, SIZE, SMALL, SMALL, WIDE, OPEN, ZERO, WIDE]),
    (18, &[ID, OPEN, SMALL, ID]),
    (25, &[ID, ZERO, ZERO, ID]),
    (31, &[ID, ID, SIZE, SIZE, SMALL, ZERO, SMALL, ZERO]),
    (33, &[ID, ID, SIZE, SIZE, SMALL, ZERO, SMALL, ZERO]),
    (35, &[OPEN, MODE, ZERO, ZERO, NAME]),
    (36, &[ID]),
    (43, &[ID, SIZE, SIZE, SMALL, ZERO]),
    (44, &[ID, SIZE, LENGTH, ZERO, WIDE, ZERO, ZERO]),
    (45, &[ID, SMALL, ZERO, NAME, NAME]),
    (request::SYNC, &[]),
    (request::SAVE, &[]),
];

fn check(bytes: &[u8]) -> bool {
    let choices = &mut Choices(bytes);
    let writable = choices.below(4) != 3;
    let scratch = scratch_folder();
    let inside = scratch.path().join("inside");
    let outside = scratch.path().join("outside");
    fs::create_dir_all(inside.join("folder")).unwrap();
    fs::write(inside.join("file"), "contents").unwrap();
    symlink("../outside", inside.join("link")).unwrap();
    symlink("../outside/secret", inside.join("link-to-secret")).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("secret"), SECRET).unwrap();
    let outside_before = describe(&outside);
    let inside_before = describe(&inside);

    // The second server continues from the state of the first, which the guest may have changed.
    let (first_is_valid, mut state) = serve(&inside, writable, Vec::new(), choices);
    if !state.is_empty() && choices.below(2) == 1 {
        let index = choices.below(state.len());
        state[index] = choices.byte();
    }
    let (second_is_valid, _) = serve(&inside, writable, state, choices);

    assert_eq!(describe(&outside), outside_before);
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 2);
    if !writable {
        assert_eq!(describe(&inside), inside_before);
    }
    check_harmless(&inside);
    first_is_valid && second_is_valid
}

/// Returns whether the server took all the requests, and the state that it saved.
fn serve(folder: &Path, writable: bool, state: Vec<u8>, choices: &mut Choices) -> (bool, Vec<u8>) {
    let hello = Hello {
        first_id: if state.is_empty() { 2 } else { 100 },
        state: state.into(),
        ..Hello::default()
    };
    let mut requests = hello.to_request().unwrap();
    for id in 0..choices.below(64) {
        requests.extend(choose_request(id as u64 + 1, choices));
    }
    requests.extend(new_request(request::SAVE, 1, &[]));
    let root = Root {
        folder: File::open(folder).unwrap().into(),
        is_process_root: false,
        writable,
    };
    let mut space: u64 = 8 << 20;
    let reserve = move |bytes, _| space.checked_sub(bytes).map(|left| space = left).is_some();

    let (guest, server) = UnixStream::pair().unwrap();
    (&guest).write_all(&requests).unwrap();
    guest.shutdown(Shutdown::Write).unwrap();
    let replies = thread::spawn(move || read_replies(guest));
    let end = spacelet_mount::serve(root, &server, Some(Box::new(reserve)));
    drop(server);
    let state = replies.join().unwrap();
    (end.kind() == ErrorKind::UnexpectedEof, state)
}

fn choose_request(id: u64, choices: &mut Choices) -> Vec<u8> {
    let (opcode, fields) = choices.pick(&REQUESTS);
    let node = choices.mostly(&IDS, 8);
    let mut body = Vec::new();
    for field in fields {
        match *field {
            Field::Number(usual, width) => {
                body.extend(&choices.mostly(usual, width).to_le_bytes()[..width]);
            }
            Field::Name => body.extend([choices.pick(&NAMES).as_bytes(), &[0]].concat()),
        }
    }
    let mut request = if choices.rarely() {
        let opcode = choices.below(64) as i32;
        let length = choices.below(100);
        new_request(opcode, id, choices.bytes(length))
    } else {
        new_request(opcode, id, &body)
    };
    request[16..24].copy_from_slice(&node.to_le_bytes());
    request
}

/// Returns the last state that was saved.
fn read_replies(stream: UnixStream) -> Vec<u8> {
    let mut stream = BufReader::new(stream);
    let mut buffer = Vec::new();
    let mut state = Vec::new();
    while let Ok(reply) = read_message(&mut stream, &mut buffer, MAX_STATE_MESSAGE) {
        let body = &reply[REPLY_HEADER_BYTES..];
        assert!(!body.starts_with(SECRET));
        if Header::of(reply).unwrap().code == notice::SAVED {
            state = body.into();
        }
    }
    state
}

/// Any change to an entry shows in its mode, size, links or times.
fn describe(path: &Path) -> Vec<(PathBuf, [i64; 5])> {
    let stat = path.symlink_metadata().unwrap();
    let fields = [
        stat.mode().into(),
        stat.size() as i64,
        stat.nlink() as i64,
        stat.mtime(),
        stat.ctime_nsec(),
    ];
    let mut entries = vec![(path.into(), fields)];
    if stat.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            entries.extend(describe(&entry.unwrap().path()));
        }
    }
    entries.sort();
    entries
}

/// It also makes each folder readable again, so that the folder can be removed.
fn check_harmless(path: &Path) {
    let stat = path.symlink_metadata().unwrap();
    let kind = stat.file_type();
    assert!(
        !kind.is_char_device() && !kind.is_block_device(),
        "{path:?}"
    );
    if !kind.is_dir() {
        return assert_eq!(stat.mode() & 0o6000, 0, "{path:?}");
    }
    fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap();
    for entry in fs::read_dir(path).unwrap() {
        check_harmless(&entry.unwrap().path());
    }
}
