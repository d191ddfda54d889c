//! Errors that name a line of a recipe.

use crate::error::Error;

/// Where in a recipe something is written.
#[derive(Clone, Debug)]
pub(super) struct Location {
    /// The file's name, or the kind of an instruction that comes from no file.
    pub name: String,
    pub line: Option<usize>,
}

impl Location {
    pub fn line(file_name: &str, line: usize) -> Self {
        Self {
            name: file_name.to_owned(),
            line: Some(line),
        }
    }

    /// Adds this place to an error about an image or a download.
    pub fn locate(&self, error: Error) -> Error {
        match error {
            Error::Image { .. } => self.error(error.to_string()),
            other => other,
        }
    }

    pub fn error(&self, problem: impl AsRef<str>) -> Error {
        match self.line {
            Some(line) => recipe_error(&format!("{}, line {line}", self.name), problem),
            None => recipe_error(&self.name, problem),
        }
    }
}

pub(super) fn recipe_error(location: &str, problem: impl AsRef<str>) -> Error {
    Error::Recipe {
        place: one_line(location, 300),
        problem: one_line(problem.as_ref(), 950),
    }
}

/// Makes text safe for one line of a terminal, and cuts it to `limit` characters.
pub(super) fn one_line(text: &str, limit: usize) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let mut line: String = text.chars().take(limit).map(printable).collect();
    if text.chars().nth(limit).is_some() {
        line.push_str("...");
    }
    line
}
