//! Forks and saved sandboxes keep memory, files and processes, and share nothing afterwards.

mod busy;
mod crashes;
mod damage;
mod failures;
mod forks;
mod generators;
mod pauses;

use std::io::{self, Write};

use spacelet_vmm::{Command, Home, Sandbox, Store};
use tempfile::TempDir;

use crate::processes::wait_until;
use crate::support::*;

/// A sandbox in which `note_server.py` is listening.
fn note_server() -> Sandbox {
    let sandbox = sandbox();
    let source = include_bytes!("../../programs/note_server.py");
    sandbox.write_file("note_server.py", &source[..]).unwrap();
    sandbox
        .spawn(&Command::shell("exec python3 note_server.py"))
        .unwrap();
    wait_until("it listens", || sandbox.connect(8000).is_ok());
    sandbox
}

#[track_caller]
fn ask(sandbox: &Sandbox, request: &str) -> String {
    let mut stream = sandbox.connect(8000).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    writeln!(stream, "{request}").unwrap();
    io::read_to_string(stream).unwrap()
}

#[track_caller]
fn write(sandbox: &Sandbox, word: &str) {
    assert_eq!(ask(sandbox, &format!("write {word}")), "written");
}

/// A store on the cache's file system, so that the root disk is linked rather than copied.
pub fn store() -> (TempDir, Store) {
    template();
    let home = Home::from_env().unwrap();
    let folder = TempDir::with_prefix_in("test-store-", home.folder()).unwrap();
    let store = Store::open(folder.path()).unwrap();
    (folder, store)
}

fn resume(store: &Store, name: &str) -> Sandbox {
    store.resume(name).unwrap().start().unwrap()
}

fn file_names(folder: &std::path::Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    names
}
