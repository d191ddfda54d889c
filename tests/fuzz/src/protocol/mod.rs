//! What the supervisor reads from guest-init and from a worker. An input's first byte picks a part.

mod download;
mod examples;
mod streams;

use std::fmt::Debug;
use std::io::Read;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_protocol::service::{BundleKind, JournalEntry};
use spacelet_protocol::{FrameReader, MAX_FRAME, control, encode, service};
use spacelet_vmm::fuzzing::{decode_responses, guest_error};
use spacelet_vmm::{CellEvent, ProcessEvent, Status};

use crate::choices::Choices;
use crate::{Harness, assert_safe_text};

/// What the supervisor reads from guest-init and from a worker.
pub const PROTOCOL: Harness = Harness {
    check,
    seeds: examples::seeds,
    // A frame's buffer, and what serde reserves for a list of any claimed length.
    heap: 5 * MAX_FRAME,
};

#[derive(Clone, Copy)]
enum Part {
    Control,
    Download,
    Service,
    Bundle,
    Chunks,
    Event,
    Changes,
}

fn check(bytes: &[u8]) -> bool {
    use Part::*;
    let mut input = Choices(bytes);
    let part = input.pick(&[Control, Download, Service, Bundle, Chunks, Event, Changes]);
    let step = 1 + usize::from(input.byte());
    let bytes = input.0;
    match part {
        Control => check_control(&frames(bytes, step)),
        Download => download::check(frames(bytes, step)),
        Service => check_service(&frames(bytes, step)),
        Bundle => bundle(bytes, step),
        Chunks => streams::chunks(bytes),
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
    for message in &messages {
        encode(message, &mut again).unwrap();
    }
    assert_eq!(messages, read_all::<T>(&again, usize::MAX));
    messages
}

fn read_all<T: DeserializeOwned>(mut bytes: &[u8], step: usize) -> Vec<T> {
    let mut reader = FrameReader::default();
    let mut messages = Vec::new();
    loop {
        match reader.take() {
            Ok(Some(message)) => messages.push(message),
            Ok(None) if !bytes.is_empty() => {
                let count = reader.fill((&mut bytes).take(step as u64)).unwrap();
                assert_ne!(count, 0, "a reader would take that for the end");
            }
            _ => return messages,
        }
    }
}

fn check_control(responses: &[control::Response]) -> bool {
    for response in responses {
        if let control::Response::Failed(failure) = response {
            assert_safe_text(&guest_error(failure.clone()).to_string(), 6100);
        }
    }
    !responses.is_empty()
}

fn check_service(responses: &[service::Response]) -> bool {
    let decoded = decode_responses(responses);
    assert!(decoded.files.iter().all(|file| file.mode <= 0o7777));
    for event in decoded.process {
        // A caller adds 128 for the exit status.
        assert!(!matches!(
            event,
            ProcessEvent::Ended(Status::Signaled(128..))
        ));
    }
    !responses.is_empty()
}

/// A whole bundle is one event, whatever its chunks, and holds no more than was sent.
fn bundle(bytes: &[u8], step: usize) -> bool {
    let [whole, in_chunks] = [usize::MAX, step].map(|step| {
        let start = JournalEntry::Bundle(BundleKind::Value, bytes.len() as u64);
        let chunks = bytes
            .chunks(step)
            .map(|chunk| JournalEntry::BundleData(chunk.to_vec().into()));
        let entries = [start].into_iter().chain(chunks);
        decode_responses(&Vec::from_iter(entries.map(service::Response::Entry))).cell
    });
    assert_eq!(whole, in_chunks);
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
