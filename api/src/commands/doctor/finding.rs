//! The result of one check.

use std::fmt::Display;

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Pass,
    /// Sandboxes will run, but not at their best, or only after a build.
    Note,
    Fail,
}

impl Verdict {
    pub fn label(self) -> &'static str {
        match self {
            Self::Pass => "ok",
            Self::Note => "note",
            Self::Fail => "FAIL",
        }
    }
}

/// A verdict, and the text that explains it.
pub type Finding = (Verdict, String);

pub fn failed(cause: impl Display) -> Finding {
    (Verdict::Fail, cause.to_string())
}
