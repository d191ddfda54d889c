//! A call's result, kept to a size that a model can read.

use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{CallToolResult, ContentBlock};

/// Of a long text, this much of the start is kept, and as much of the end.
const KEPT_BYTES: usize = 8 << 10;
const MOST_IMAGES: usize = 10;
/// As base64 it stays under the 5 MB that models commonly accept.
pub const LARGEST_IMAGE: usize = 3 << 20;

#[derive(Default)]
pub struct Report {
    pub stdout: Excerpt,
    pub stderr: Excerpt,
    /// What a cell displayed or came to, as text.
    pub values: Excerpt,
    blocks: Vec<ContentBlock>,
    images_left_out: usize,
    notes: Vec<String>,
    has_failed: bool,
}

/// The start and the end of a text.
#[derive(Default)]
pub struct Excerpt {
    start: Vec<u8>,
    end: VecDeque<u8>,
    left_out: usize,
}

impl Report {
    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    pub fn fail(&mut self, why: impl Into<String>) {
        self.has_failed = true;
        self.note(why);
    }

    pub fn attach(&mut self, block: ContentBlock) {
        self.blocks.push(block);
    }

    /// Returns false if the bytes are no image of a kind that models take.
    pub fn show(&mut self, bytes: &[u8]) -> bool {
        let Some(media_type) = image_type(bytes) else {
            return false;
        };
        match self.blocks.len() < MOST_IMAGES && bytes.len() <= LARGEST_IMAGE {
            true => self.attach(ContentBlock::image(
                BASE64_STANDARD.encode(bytes),
                media_type,
            )),
            false => self.images_left_out += 1,
        }
        true
    }

    pub fn finish(mut self) -> CallToolResult {
        if let count @ 1.. = self.images_left_out {
            let size = LARGEST_IMAGE >> 20;
            self.note(format!(
                "Images left out: {count}. A call returns {MOST_IMAGES}, each up to {size} MiB."
            ));
        }
        let texts = [
            ("", self.stdout),
            ("Standard error:\n", self.stderr),
            ("", self.values),
        ];
        let texts = texts.into_iter().filter(|it| !it.1.start.is_empty());
        let mut content = Vec::from_iter(
            texts.map(|(title, it)| ContentBlock::text(title.to_owned() + &it.text())),
        );
        content.extend(self.blocks);
        if content.is_empty() && self.notes.is_empty() {
            self.notes.push("It succeeded, with no output.".into());
        }
        content.extend(self.notes.into_iter().map(ContentBlock::text));
        match self.has_failed {
            true => CallToolResult::error(content),
            false => CallToolResult::success(content),
        }
    }
}

impl Excerpt {
    pub fn add(&mut self, bytes: &[u8]) {
        let (start, rest) = bytes.split_at(bytes.len().min(KEPT_BYTES - self.start.len()));
        self.start.extend(start);
        self.end.extend(rest);
        let excess = self.end.len().saturating_sub(KEPT_BYTES);
        self.end.drain(..excess);
        self.left_out = self.left_out.saturating_add(excess);
    }

    pub fn add_line(&mut self, text: &str) {
        if !self.start.is_empty() {
            self.add(b"\n");
        }
        self.add(text.as_bytes());
    }

    pub fn text(mut self) -> String {
        if self.left_out > 0 {
            let gap = format!("\n[{} bytes are left out here]\n", self.left_out);
            self.start.extend(gap.bytes());
        }
        self.start.extend(self.end);
        String::from_utf8_lossy(&self.start).into_owned()
    }
}

/// By the bytes, since a model's provider refuses a whole conversation over a mislabelled image.
pub fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => Some("image/webp"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt(text: &str) -> String {
        let mut excerpt = Excerpt::default();
        (text.as_bytes().chunks(1001)).for_each(|chunk| excerpt.add(chunk));
        excerpt.text()
    }

    #[test]
    fn only_the_middle_of_a_long_text_is_left_out() {
        let whole = format!("a{}z", "é".repeat(KEPT_BYTES - 1));
        assert_eq!(excerpt(&whole), whole);
        let (start, end) = ("a".repeat(KEPT_BYTES), "z".repeat(KEPT_BYTES));
        assert_eq!(
            excerpt(&format!("{start}12345{end}")),
            format!("{start}\n[5 bytes are left out here]\n{end}")
        );
    }
}
