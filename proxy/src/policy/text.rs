//! Reads small text files: UTF-8, or UTF-16 with a byte-order mark.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;

const MAX_FILE_LEN: usize = 4 << 20;

pub(super) fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_FILE_LEN as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE_LEN {
        return Err(io::Error::other("it is larger than 4 MiB"));
    }
    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    if !is_malformed {
        return Ok(text.into_owned());
    }
    if encoding != UTF_8 {
        return Err(io::Error::other("its UTF-16 is damaged; save it as UTF-8"));
    }
    let line = line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
    Err(io::Error::other(format!(
        "line {line} is not UTF-8; save it as UTF-8"
    )))
}

/// The number of the line, counted from 1, that holds the byte at `offset`.
pub(super) fn line_at(text: &str, offset: usize) -> usize {
    1 + text
        .bytes()
        .take(offset)
        .filter(|&byte| byte == b'\n')
        .count()
}
