//! Cuts a program's output into events, between characters.

use super::events::{Event, Text};
use crate::report::text_and_bytes;

/// Holds back the start of a character until its end comes.
#[derive(Default)]
pub struct Joiner([Vec<u8>; 2]);

#[derive(Clone, Copy)]
pub enum Output {
    Stdout,
    Stderr,
}

impl Joiner {
    pub fn add(&mut self, output: Output, bytes: &[u8]) -> Vec<Event> {
        let held = &mut self.0[output as usize];
        held.extend(bytes);
        let tail = held
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let is_open = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest = held.split_off(held.len() - if is_open { tail.len() } else { 0 });
        Vec::from_iter(output.event(&std::mem::replace(held, rest)))
    }

    /// What is held, and then `last`.
    pub fn end_with(&mut self, last: Event) -> Vec<Event> {
        let [stdout, stderr] = std::mem::take(&mut self.0);
        let held = [Output::Stdout.event(&stdout), Output::Stderr.event(&stderr)];
        held.into_iter().flatten().chain([last]).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }
}

impl Output {
    fn event(self, bytes: &[u8]) -> Option<Event> {
        let (text, base64) = text_and_bytes(bytes, false);
        (!bytes.is_empty()).then_some(match self {
            Self::Stdout => Event::Stdout(Text { text, base64 }),
            Self::Stderr => Event::Stderr(Text { text, base64 }),
        })
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    fn pieces(bytes: &[u8], size: usize) -> Vec<Text> {
        let mut joiner = Joiner::default();
        let mut events = Vec::from_iter(
            bytes
                .chunks(size)
                .flat_map(|it| joiner.add(Output::Stdout, it)),
        );
        events.extend(joiner.end_with(Event::Missed));
        let text = |event| {
            if let Event::Stdout(text) = event {
                Some(text)
            } else {
                None
            }
        };
        events.into_iter().filter_map(text).collect()
    }

    #[test]
    fn no_split_breaks_a_character_or_loses_a_byte() {
        let (text, binary) = ("aé€😀b", b"\xf0\x9f\xff\xc3\xa9\x80\xe2\x82");
        for size in 1..12 {
            assert_eq!(
                String::from_iter(pieces(text.as_bytes(), size).into_iter().map(|it| it.text)),
                text
            );
            let exact = |piece: Text| match piece.base64 {
                Some(base64) => BASE64_STANDARD.decode(base64).unwrap(),
                None => piece.text.into_bytes(),
            };
            assert_eq!(
                Vec::from_iter(pieces(binary, size).into_iter().flat_map(exact)),
                binary
            );
        }
    }
}
