//! The lines of a stream.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use spacelet_vmm::{CellError, CellStatus, Rich};
use utoipa::ToSchema;

use crate::Problem;
use crate::http::errors::ProblemDocument;
use crate::report::{Denial, Ending, Report};

/// One line of a stream.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = StreamLine)]
pub struct Line {
    #[serde(flatten)]
    pub event: Event,
    /// Where to follow from, in order to get just the lines after this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// The process or the cell has this id.
    Started {
        id: u64,
    },
    Stdout(Text),
    Stderr(Text),
    /// Events are missing here, since too many came while nothing followed them.
    Missed,
    /// The last line of a process.
    Ended {
        #[serde(flatten)]
        ending: Ending,
        denied: Vec<Denial>,
    },
    /// The last line of a run. Its output came in the lines before.
    Result(Box<Report>),
    /// The cell began, as its interpreter's nth.
    Began {
        number: u64,
    },
    Display {
        forms: MimeBundle,
    },
    Value {
        forms: MimeBundle,
    },
    Error(CellException),
    /// The last line of a cell.
    Finished {
        status: CellOutcome,
        denied: Vec<Denial>,
    },
    /// A change at a path, relative to the watched folder.
    Changed {
        change: Change,
        path: String,
    },
    /// One line of a build's log.
    Log {
        text: String,
    },
    /// The last line of a build that has succeeded.
    Built,
    /// The stream can't go on.
    Problem(ProblemDocument),
}

/// A piece of output, which never ends inside a character.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Text {
    pub text: String,
    /// The exact bytes, only if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
}

/// A value by media type. `text/*`, JSON, XML and JavaScript are text, and all others base64.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Forms)]
pub struct MimeBundle(BTreeMap<String, String>);

/// What a cell raised.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = CellError)]
pub struct CellException {
    name: String,
    value: String,
    traceback: String,
}

/// After `interpreter_died`, the context needs a restart.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = CellStatus)]
pub enum CellOutcome {
    Succeeded,
    Failed,
    Interrupted,
    TimedOut,
    InterpreterDied,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Created,
    Written,
    Removed,
    MovedAway,
    AttributesChanged,
}

impl From<Event> for Line {
    fn from(event: Event) -> Self {
        Self {
            event,
            position: None,
        }
    }
}

impl From<Problem> for Line {
    fn from(problem: Problem) -> Self {
        Event::Problem(problem.into()).into()
    }
}

impl From<Rich> for MimeBundle {
    fn from(rich: Rich) -> Self {
        let encode = |(name, bytes): (&str, &[u8])| {
            let is_text = name.starts_with("text/")
                || ["json", "xml", "javascript"]
                    .iter()
                    .any(|end| name.ends_with(end));
            if is_text {
                (name.into(), String::from_utf8_lossy(bytes).into())
            } else {
                (name.into(), BASE64_STANDARD.encode(bytes))
            }
        };
        Self(rich.forms().map(encode).collect())
    }
}

impl From<CellError> for CellException {
    fn from(error: CellError) -> Self {
        Self {
            name: error.name,
            value: error.value,
            traceback: error.traceback,
        }
    }
}

impl From<CellStatus> for CellOutcome {
    fn from(status: CellStatus) -> Self {
        match status {
            CellStatus::Succeeded => Self::Succeeded,
            CellStatus::Interrupted => Self::Interrupted,
            CellStatus::TimedOut => Self::TimedOut,
            CellStatus::InterpreterDied(_) => Self::InterpreterDied,
            _ => Self::Failed,
        }
    }
}
