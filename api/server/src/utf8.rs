//! Splits a stream of bytes between UTF-8 characters. Invalid bytes pass through unchanged.

use std::mem;

/// Holds back the first bytes of a character until its last byte arrives.
#[derive(Default)]
pub struct Utf8Splitter {
    pending: Vec<u8>,
}

impl Utf8Splitter {
    /// Returns the pending bytes and `chunk`, without any incomplete character at the end.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut bytes = self.flush();
        bytes.extend(chunk);
        self.pending = bytes.split_off(trim_incomplete(&bytes).len());
        bytes
    }

    /// Returns the pending bytes, at the end of the stream.
    pub fn flush(&mut self) -> Vec<u8> {
        mem::take(&mut self.pending)
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }
}

/// Removes a last character that more bytes could still complete.
pub fn trim_incomplete(bytes: &[u8]) -> &[u8] {
    let tail = bytes.utf8_chunks().last().map(|chunk| chunk.invalid());
    match tail.map(|tail| (tail.len(), str::from_utf8(tail))) {
        Some((length, Err(error))) if error.error_len().is_none() => &bytes[..bytes.len() - length],
        _ => bytes,
    }
}

/// The text in `bytes`, if they are UTF-8. Bytes that were cut at a limit may end inside a
/// character, which is then left out.
pub fn as_text(bytes: &[u8], is_truncated: bool) -> Option<&str> {
    match str::from_utf8(bytes) {
        Err(_) if is_truncated => str::from_utf8(trim_incomplete(bytes)).ok(),
        text => text.ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_character_that_can_still_be_completed_is_held_back() {
        let mut splitter = Utf8Splitter::default();
        assert_eq!(splitter.push(b"a\xff"), b"a\xff");
        assert_eq!(splitter.push(b"\xff\xe2\x82"), b"\xff");
        assert_eq!(splitter.push(b"\xac\xc3"), "€".as_bytes());
        assert_eq!(splitter.flush(), b"\xc3");
        assert!(splitter.is_empty());
    }

    #[test]
    fn truncation_excuses_only_the_last_character() {
        assert_eq!(as_text(b"a\xc3", true), Some("a"));
        assert_eq!(as_text(b"a\xc3", false), None);
        assert_eq!(as_text(b"\xffa\xc3", true), None);
    }
}
