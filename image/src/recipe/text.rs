//! Reading users' text files, and suggesting what a misspelt word meant.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;

use super::location::{Location, one_line, recipe_error};
use crate::error::Error;

const MAX_BYTES: usize = 1 << 20;

/// Reads just enough of a file for `decode` to refuse one that is too large.
pub(super) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| read_error(path, &cause))?;
    Ok(bytes)
}

/// For a file or folder that the user has named.
pub(super) fn read_error(path: &Path, cause: &io::Error) -> Error {
    recipe_error(
        &path.to_string_lossy(),
        format!("it cannot be read: {cause}"),
    )
}

/// UTF-8, or UTF-16 with a byte-order mark. Every line of the result ends in LF alone.
pub(super) fn decode(bytes: &[u8], file_name: &str) -> Result<String, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(recipe_error(
            file_name,
            "it is larger than the limit of 1 MiB",
        ));
    }
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    // NULs are what UTF-16 without a byte-order mark looks like.
    let is_invalid = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    if let Some(offset) = text.find(is_invalid) {
        let location = Location::line(file_name, 1 + text[..offset].matches('\n').count());
        return Err(location.error("this is not UTF-8 text; save the file as UTF-8"));
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.contains('\n') {
        Ok(text)
    } else {
        Ok(text.replace('\r', "\n"))
    }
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
