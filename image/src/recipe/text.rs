//! Reading users' text, and quoting it back.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::{Place, fault};
use crate::Error;

const MAX_BYTES: usize = 1 << 20;

/// Reads just enough of a file for `decode` to refuse one that is too large.
pub(super) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| unreadable(path, &cause))?;
    Ok(bytes)
}

/// For a file or folder that the user has named.
pub(super) fn unreadable(path: &Path, cause: &io::Error) -> Error {
    fault(
        &path.to_string_lossy(),
        format!("it cannot be read: {cause}"),
    )
}

/// UTF-8, or UTF-16 with a byte-order mark. Every line of the result ends in LF alone.
pub(super) fn decode(bytes: &[u8], file_name: &str) -> Result<String, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(fault(file_name, "it is larger than the limit of 1 MiB"));
    }
    let not_utf8 = |before: &[u8]| {
        Place::line(file_name, line_at(before, before.len()))
            .fault("this is not UTF-8 text; save the file as UTF-8")
    };
    let from_utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        let text = String::from_utf16(&units).ok();
        text.filter(|_| bytes.len().is_multiple_of(2))
            .ok_or_else(|| not_utf8(&[]))
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec())
            .map_err(|error| not_utf8(&bytes[..error.utf8_error().valid_up_to()]))?,
    };
    if let Some(at) = text.find('\0') {
        return Err(not_utf8(&text.as_bytes()[..at]));
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    Ok(match text.contains('\n') {
        true => text,
        false => text.replace('\r', "\n"),
    })
}

pub(super) fn line_at(text: &[u8], offset: usize) -> usize {
    let before = text.iter().take(offset);
    1 + before.filter(|&&byte| byte == b'\n').count()
}

/// Makes text safe for one line of a terminal, and cuts it to `limit` characters.
pub(super) fn one_line(text: &str, limit: usize) -> String {
    let plain = |c: char| if c.is_control() { ' ' } else { c };
    let mut line: String = text.chars().take(limit).map(plain).collect();
    if text.chars().nth(limit).is_some() {
        line.push_str("...");
    }
    line
}

/// What to say after naming an unknown `word`.
pub(super) fn suggest(word: &str, known: &[&str]) -> String {
    let word = one_line(word, 40).to_lowercase();
    let distance = |name: &str| strsim::osa_distance(&word, &name.to_lowercase());
    match known.iter().min_by_key(|name| distance(name)) {
        Some(name) if distance(name) <= name.len().div_ceil(3) => format!("did you mean {name}?"),
        _ => format!("use one of {}", known.join(", ")),
    }
}
