//! A call's result, kept to a size that a model can read.

use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{CallToolResult, ContentBlock};
use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};

use super::images::{self, FittedImage, Image};
use crate::Result;

/// A long text keeps this much of its start and of its end.
const KEPT_BYTES: usize = 8 << 10;
const MAX_IMAGES: usize = 10;
/// The limit on all of a call's images together, before they are scaled.
pub const MAX_IMAGE_BYTES: usize = 64 << 20;
/// For the JSON around the blocks, and the notes on images.
const OVERHEAD_BYTES: usize = 16 << 10;

/// Limits how many results are scaled at once, since each may take 512 MiB.
static SCALING_PERMITS: Semaphore = Semaphore::const_new(2);

#[derive(Default)]
pub struct ToolOutput {
    pub stdout: Excerpt,
    pub stderr: Excerpt,
    /// What a cell displayed, and its value, as text.
    pub values: Excerpt,
    blocks: Vec<ContentBlock>,
    images: Vec<Image>,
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

impl ToolOutput {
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

    /// Returns false unless the bytes are an image in a format that models accept.
    pub fn add_image(&mut self, bytes: &[u8]) -> bool {
        let Some(format) = images::format_of(bytes) else {
            return false;
        };
        let held: usize = self.images.iter().map(|image| image.bytes.len()).sum();
        if self.images.len() < MAX_IMAGES && held + bytes.len() <= MAX_IMAGE_BYTES {
            self.images.push(Image {
                bytes: bytes.into(),
                format,
            });
        } else {
            self.images_left_out += 1;
        }
        true
    }

    /// As JSON, the result takes at most `max_bytes`.
    pub async fn finish(self, max_bytes: usize) -> Result<CallToolResult, JoinError> {
        if self.images.is_empty() {
            return Ok(self.into_result(max_bytes));
        }
        let permit = SCALING_PERMITS.acquire().await;
        spawn_blocking(move || {
            let _permit = permit;
            self.into_result(max_bytes)
        })
        .await
    }

    fn into_result(mut self, max_bytes: usize) -> CallToolResult {
        if let count @ 1.. = self.images_left_out {
            let size = MAX_IMAGE_BYTES >> 20;
            self.note(format!(
                "Images left out: {count}. A call takes {MAX_IMAGES}, of {size} MiB together."
            ));
        }
        let texts = [
            ("", self.stdout),
            ("Standard error:\n", self.stderr),
            ("", self.values),
        ]
        .into_iter()
        .filter(|(_, excerpt)| !excerpt.start.is_empty());
        let mut content = Vec::from_iter(
            texts.map(|(title, excerpt)| ContentBlock::text(title.to_owned() + &excerpt.text())),
        );
        content.extend(self.blocks);
        if !self.images.is_empty() {
            let text = serde_json::to_vec(&(&content, &self.notes)).unwrap_or_default();
            let room = max_bytes.saturating_sub(text.len() + OVERHEAD_BYTES);
            content.extend(image_blocks(self.images, room, &mut self.notes));
        }
        if content.is_empty() && self.notes.is_empty() {
            self.notes.push("It succeeded, with no output.".into());
        }
        content.extend(self.notes.into_iter().map(ContentBlock::text));
        if self.has_failed {
            CallToolResult::error(content)
        } else {
            CallToolResult::success(content)
        }
    }
}

/// As base64, the images take at most `max_bytes`.
fn image_blocks(
    images: Vec<Image>,
    max_bytes: usize,
    notes: &mut Vec<String>,
) -> Vec<ContentBlock> {
    let mut blocks = Vec::new();
    for (number, result) in (1..).zip(images::fit_all(images, max_bytes / 4 * 3)) {
        let FittedImage { image, scaling } = match result {
            Ok(fitted) => fitted,
            Err(error) => {
                let cause = error.to_string();
                notes.push(format!("Image {number} is left out: {cause:.200}."));
                continue;
            }
        };
        if let Some([(old_width, old_height), (width, height)]) = scaling {
            notes.push(format!(
                "Image {number} was scaled from {old_width}x{old_height} to {width}x{height}."
            ));
        }
        blocks.push(ContentBlock::image(
            BASE64_STANDARD.encode(image.bytes),
            image.format.to_mime_type(),
        ));
    }
    blocks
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

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt(text: &str) -> String {
        let mut excerpt = Excerpt::default();
        text.as_bytes()
            .chunks(1001)
            .for_each(|chunk| excerpt.add(chunk));
        excerpt.text()
    }

    #[test]
    fn a_result_with_text_and_ten_images_fits_its_limit() {
        const LIMIT: usize = 1 << 20;
        let mut output = ToolOutput::default();
        output.stdout.add(&[1; 4 * KEPT_BYTES]);
        let image = images::tests::noise(300, 300, image::ImageFormat::Png);
        for _ in 0..MAX_IMAGES {
            assert!(output.add_image(&image.bytes));
        }
        let json = serde_json::to_string(&output.into_result(LIMIT)).unwrap();
        assert!(json.len() <= LIMIT, "{}", json.len());
        assert_eq!(json.matches("image/png").count(), MAX_IMAGES);
    }

    #[test]
    fn only_the_middle_of_a_long_text_is_left_out() {
        let whole = format!("a{}z", "é".repeat(KEPT_BYTES - 1));
        assert_eq!(excerpt(&whole), whole);
        let start = "a".repeat(KEPT_BYTES);
        let end = "z".repeat(KEPT_BYTES);
        assert_eq!(
            excerpt(&format!("{start}12345{end}")),
            format!("{start}\n[5 bytes are left out here]\n{end}")
        );
    }
}
