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

/// A sandbox in which `keeper.py` is listening.
fn keeper() -> Sandbox {
    let sandbox = sandbox();
    let source = include_bytes!("../../programs/keeper.py");
    sandbox.write_file("keeper.py", &source[..]).unwrap();
    sandbox
        .spawn(&Command::shell("exec python3 keeper.py"))
        .unwrap();
    wait_until("it listens", || sandbox.connect(8000).is_ok());
    sandbox
}

#[track_caller]
fn ask(keeper: &Sandbox, request: &str) -> String {
    let mut stream = keeper.connect(8000).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    writeln!(stream, "{request}").unwrap();
    io::read_to_string(stream).unwrap()
}

#[track_caller]
fn write(keeper: &Sandbox, word: &str) {
    assert_eq!(ask(keeper, &format!("write {word}")), "written");
}

/// On the cache's file system, so that the root disk is linked rather than copied.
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
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    names
}
