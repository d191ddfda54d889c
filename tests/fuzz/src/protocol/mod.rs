//! What the supervisor reads from guest-init and from a worker. An input's first byte picks a part.

mod download;
mod examples;
mod streams;

use std::fmt::Debug;
use std::io::Read;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_protocol::service::{Answer, Bundle, Entry};
use spacelet_protocol::{FrameReader, MAX_FRAME, Reply, encode};
use spacelet_vmm::fuzzing::{guest_error, read_answers};
use spacelet_vmm::{CellEvent, ProcessEvent, Status};

use crate::choices::Choices;
use crate::{Harness, assert_inert};

/// What the supervisor reads from guest-init and from a worker.
pub const PROTOCOL: Harness = Harness {
    check,
    seeds: examples::seeds,
    // A frame's buffer, and what serde reserves for a list of any claimed length.
    heap: 5 * MAX_FRAME,
};

#[derive(Clone, Copy)]
enum Part {
    Replies,
    Download,
    Answers,
    Bundle,
    Pieces,
    Event,
    Changes,
}

fn check(bytes: &[u8]) -> bool {
    use Part::*;
    let mut input = Choices(bytes);
    let part = input.pick(&[Replies, Download, Answers, Bundle, Pieces, Event, Changes]);
    let (step, bytes) = (1 + usize::from(input.byte()), input.0);
    match part {
        Replies => replies(&frames(bytes, step)),
        Download => download::check(frames(bytes, step)),
        Answers => answers(&frames(bytes, step)),
        Bundle => bundle(bytes, step),
        Pieces => streams::pieces(bytes),
        Event => streams::event(bytes),
        Changes => streams::changes(bytes),
    }
}

/// The messages up to the first fault. They are the same however the bytes arrive.
fn frames<T: Serialize + DeserializeOwned + PartialEq + Debug>(
    bytes: &[u8],
    step: usize,
) -> Vec<T> {
    let messages = read_all(bytes, usize::MAX);
    assert_eq!(messages, read_all::<T>(bytes, step));
    let mut again = Vec::new();
    (messages.iter()).for_each(|message| encode(message, &mut again).unwrap());
    assert_eq!(messages, read_all::<T>(&again, usize::MAX));
    messages
}

fn read_all<T: DeserializeOwned>(mut bytes: &[u8], step: usize) -> Vec<T> {
    let (mut reader, mut messages) = (FrameReader::default(), Vec::new());
    loop {
        match reader.take() {
            Ok(Some(message)) => messages.push(message),
            Ok(None) if !bytes.is_empty() => {
                let count = reader.fill((&mut bytes).take(step as u64)).unwrap();
                assert_ne!(count, 0, "it would take that for the end");
            }
            _ => return messages,
        }
    }
}

fn replies(replies: &[Reply]) -> bool {
    for reply in replies {
        if let Reply::Failed { errno, message } = reply {
            assert_inert(&guest_error(*errno, message).to_string(), 6100);
        }
    }
    !replies.is_empty()
}

fn answers(answers: &[Answer]) -> bool {
    let readings = read_answers(answers);
    assert!(readings.files.iter().all(|file| file.mode <= 0o7777));
    for event in readings.process {
        // A caller adds 128 for the exit status.
        assert!(!matches!(
            event,
            ProcessEvent::Ended(Status::Signaled(128..))
        ));
    }
    !answers.is_empty()
}

/// A whole bundle is one event, whatever its pieces, and holds no more than was sent.
fn bundle(bytes: &[u8], step: usize) -> bool {
    let [whole, in_pieces] = [usize::MAX, step].map(|step| {
        let start = Entry::Bundle(Bundle::Value, bytes.len() as u64);
        let pieces = bytes
            .chunks(step)
            .map(|it| Entry::Piece(it.to_vec().into()));
        let entries = [start].into_iter().chain(pieces);
        read_answers(&Vec::from_iter(entries.map(Answer::Entry))).cell
    });
    assert_eq!(whole, in_pieces);
    match &whole[..] {
        [CellEvent::Missed] => false,
        [CellEvent::Value(rich)] => {
            let lengths = rich.forms().map(|(name, form)| name.len() + form.len());
            assert!(rich.forms().count() <= 64 && lengths.sum::<usize>() <= bytes.len());
            true
        }
        other => panic!("{other:?}"),
    }
}
