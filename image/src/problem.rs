//! Errors about an untrusted image, made safe to print.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use crate::error::Error;

/// What is wrong with an image. It may hold text from the image, which is not yet escaped.
pub(crate) type Problem = String;

pub(crate) fn image_error(what: impl Display, problem: impl Display) -> Error {
    Error::Image {
        what: escape_and_truncate(&what.to_string(), 300),
        problem: escape_and_truncate(&problem.to_string(), 600),
    }
}

/// Describes a failure to read an image.
pub(crate) fn read_problem(error: io::Error) -> Problem {
    match error.kind() {
        ErrorKind::UnexpectedEof => "it is cut short".into(),
        _ => error.to_string(),
    }
}

/// A name from an image, short enough to leave room for what is said about it.
pub(crate) fn quoted(name: impl AsRef<[u8]>) -> String {
    let name = String::from_utf8_lossy(name.as_ref());
    format!("\"{}\"", escape_and_truncate(&name, 160))
}

pub(crate) fn escape_and_truncate(text: &str, max_bytes: usize) -> String {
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
