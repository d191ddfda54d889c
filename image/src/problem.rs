//! Errors about untrusted input.

use std::fmt::Display;

use crate::Error;

/// What is wrong with an image. It may quote the image.
pub(crate) type Problem = String;

pub(crate) fn refuse(what: impl Display, problem: impl Display) -> Error {
    Error::Image {
        what: one_line(&what.to_string(), 300),
        problem: one_line(&problem.to_string(), 600),
    }
}

/// A name from an image, short enough to leave room for what is said about it.
pub(crate) fn quoted(name: impl AsRef<[u8]>) -> String {
    let name = String::from_utf8_lossy(name.as_ref());
    format!("\"{}\"", one_line(&name, 160))
}

fn one_line(text: &str, max_bytes: usize) -> String {
    let mut line = String::new();
    for character in text.chars() {
        if line.len() >= max_bytes {
            return line + "...";
        }
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}
