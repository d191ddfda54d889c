//! Processes, files and contexts.

pub mod contexts;
mod data;
mod files;
mod ipython;
mod processes;

use std::fmt::Debug;
use std::io::ErrorKind;

use spacelet_vmm::{Command, Error, Sandbox, Status};

use crate::support::text;

/// The output of a script that must succeed.
#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.execute(&Command::shell(script)).unwrap();
    assert_eq!(
        (output.status, text(&output.stderr)),
        (Status::Exited(0), "")
    );
    text(&output.stdout).into()
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, Error>, expected: ErrorKind, words: &str) {
    match result {
        Err(Error::Guest { kind, message, .. }) if kind == expected && message.contains(words) => {}
        other => panic!("expected {expected:?} with {words:?}, but got {other:?}"),
    }
}

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T, Error>, words: &str) {
    match result {
        Err(error @ Error::Invalid { .. }) if error.to_string().contains(words) => {}
        other => panic!("expected an invalid-argument error with {words:?}, but got {other:?}"),
    }
}

/// Bytes of every value, with no period that a lost or repeated chunk could hide in.
fn test_bytes(length: usize) -> Vec<u8> {
    Vec::from_iter(
        (0..length as u64).map(|n| (n.wrapping_mul(n).wrapping_mul(0x9e37_79b9) >> 24) as u8),
    )
}
