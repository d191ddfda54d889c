//! Turns a program's output into events, none of which ends inside a character.

use super::events::{Event, Text};
use crate::report::text_and_bytes;
use crate::utf8::Utf8Splitter;

#[derive(Default)]
pub struct OutputDecoder {
    stdout: Utf8Splitter,
    stderr: Utf8Splitter,
}

#[derive(Clone, Copy)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputDecoder {
    pub fn add(&mut self, output: OutputStream, bytes: &[u8]) -> Vec<Event> {
        let event = match output {
            OutputStream::Stdout => text(&self.stdout.push(bytes)).map(Event::Stdout),
            OutputStream::Stderr => text(&self.stderr.push(bytes)).map(Event::Stderr),
        };
        Vec::from_iter(event)
    }

    /// The events for any bytes that are held back, and then `last`.
    pub fn end_with(&mut self, last: Event) -> Vec<Event> {
        let stdout = text(&self.stdout.flush()).map(Event::Stdout);
        let stderr = text(&self.stderr.flush()).map(Event::Stderr);
        stdout.into_iter().chain(stderr).chain([last]).collect()
    }

    /// Whether no bytes are held back.
    pub fn is_empty(&self) -> bool {
        self.stdout.is_empty() && self.stderr.is_empty()
    }
}

fn text(bytes: &[u8]) -> Option<Text> {
    let (text, base64) = text_and_bytes(bytes, false);
    if bytes.is_empty() {
        None
    } else {
        Some(Text { text, base64 })
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    fn pieces(bytes: &[u8], size: usize) -> Vec<Text> {
        let mut decoder = OutputDecoder::default();
        let mut events = Vec::from_iter(
            bytes
                .chunks(size)
                .flat_map(|chunk| decoder.add(OutputStream::Stdout, chunk)),
        );
        events.extend(decoder.end_with(Event::Missed));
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
        let text = "aé€😀b";
        let binary = b"\xf0\x9f\xff\xc3\xa9\x80\xe2\x82";
        for size in 1..12 {
            assert_eq!(
                String::from_iter(
                    pieces(text.as_bytes(), size)
                        .into_iter()
                        .map(|piece| piece.text)
                ),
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
