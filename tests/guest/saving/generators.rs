//! No two copies of a sandbox get the same values from a cryptographic generator.

use std::collections::HashSet;
use std::io::{self, Write};

use spacelet_vmm::{Command, ContextConfig, Language, Sandbox};

use super::store;
use crate::processes::wait_until;
use crate::service::contexts::value;
use crate::support::*;

const PYTHON: &str = "
import os, random, secrets, ssl, uuid
seeded = random.Random(7)
def draw():
    fresh = [ssl.RAND_bytes(16).hex(), os.urandom(16).hex(), secrets.token_hex(), uuid.uuid4().hex]
    return ' '.join([str(seeded.getrandbits(64)), *fresh])
";
const PYTHON_SERVER: &str = "
import socket
server = socket.create_server(('', 8001))
while True:
    with server.accept()[0] as client:
        client.recv(1)
        client.sendall(draw().encode())
";
const NODE: &str = "
var random = require('crypto'), count = 0;
var hex = (bytes) => Buffer.from(bytes).toString('hex');
var draw = async () => [
  count++,
  random.randomUUID(),
  random.randomInt(2 ** 47),
  hex(random.randomBytes(16)),
  hex(random.getRandomValues(new Uint8Array(16))),
  hex(await require('util').promisify(random.randomBytes)(16)),
  hex(random.createECDH('prime256v1').generateKeys()),
].join(' ');
";
const NODE_SERVER: &str = "
require('net').createServer((client) => client.once('data', async () => client.end(await draw()))).listen(8002);
";

fn ask(sandbox: &Sandbox, port: u16) -> String {
    let mut stream = sandbox.connect(port).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(b"?").unwrap();
    io::read_to_string(stream).unwrap()
}

/// `draw` gives lines of one value that must continue alike in all copies, and others that must
/// not.
fn check_copies(parent: &Sandbox, draw: impl Fn(&Sandbox) -> [String; 2]) {
    // Now each generator has a state, and Node has buffered random values.
    draw(parent);
    let (_folder, store) = store();
    parent.save(&store, "snapshot").unwrap();
    let snapshot = store.template("snapshot").unwrap();
    let mut copies = parent.fork(2).unwrap();
    copies.extend([(); 2].map(|()| snapshot.start().unwrap()));
    copies.extend(copies[0].fork(1).unwrap());

    let mut seen = HashSet::new();
    let mut sequences = HashSet::new();
    for sandbox in copies.iter().chain([parent]) {
        for line in draw(sandbox) {
            let (sequence, fresh) = line.trim_matches('\'').split_once(' ').unwrap();
            sequences.insert(sequence.to_owned());
            for (index, value) in fresh.split(' ').enumerate() {
                assert!(seen.insert(value.to_owned()), "value {index} of {line}");
            }
        }
    }
    assert_eq!((sequences.len(), seen.len()), (2, 6 * (4 + 6)));
}

#[test]
fn running_programs_draw_other_values_in_each_copy() {
    let parent = sandbox();
    let python = Command::new("python3").args(["-c", &[PYTHON, PYTHON_SERVER].concat()]);
    let node = Command::new("node").args(["-e", &[NODE, NODE_SERVER].concat()]);
    for (command, port) in [(python, 8001), (node, 8002)] {
        parent.spawn(&command).unwrap();
        wait_until("it listens", || {
            parent.connect(port).is_ok_and(|mut stream| {
                stream.write_all(b"?").is_ok() && io::read_to_string(stream).is_ok()
            })
        });
    }
    check_copies(&parent, |sandbox| {
        [8001, 8002].map(|port| ask(sandbox, port))
    });
}

#[test]
fn contexts_draw_other_values_in_each_copy() {
    let parent = sandbox();
    let contexts = [
        (Language::Python, PYTHON, "draw()"),
        (Language::JavaScript, NODE, "await draw()"),
    ]
    .map(|(language, setup, cell)| {
        let context = parent.create_context(ContextConfig::new(language)).unwrap();
        assert!(context.run(setup).unwrap().error.is_none());
        (context.id(), cell)
    });
    check_copies(&parent, |sandbox| {
        contexts.map(|(id, cell)| value(&sandbox.context(id).unwrap(), cell))
    });
}
