//! Streams, as lines of JSON.

use std::collections::BTreeMap;
use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use spacelet_vmm::{
    Async, CellError, CellEvent, CellStatus, Events, FileEvent, ProcessEvent, Rich,
};
use utoipa::{IntoParams, ToSchema};

use super::joiner::{Joiner, Output};
use crate::problem::Document;
use crate::report::{Denial, Ending, Report};
use crate::{Lease, Problem};

pub const MEDIA_TYPE: &str = "application/x-ndjson";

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
        forms: Forms,
    },
    Value {
        forms: Forms,
    },
    Error(Raised),
    /// The last line of a cell.
    Finished {
        status: CellFate,
        denied: Vec<Denial>,
    },
    /// A change at a path, relative to the watched folder.
    Changed {
        change: Change,
        path: String,
    },
    /// The stream can't go on.
    Problem(Document),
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
pub struct Forms(BTreeMap<String, String>);

/// What a cell raised.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = CellError)]
pub struct Raised {
    name: String,
    value: String,
    traceback: String,
}

/// After `interpreter_died`, the context needs a restart.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = CellStatus)]
pub enum CellFate {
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

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Following {
    /// The `position` of the last line that was received. The default is the start.
    #[serde(default)]
    pub position: u64,
}

pub fn are_wanted(headers: &HeaderMap) -> bool {
    let mut accepted = headers.get_all(header::ACCEPT).into_iter();
    accepted.any(|value| value.to_str().is_ok_and(|text| text.contains(MEDIA_TYPE)))
}

pub fn respond(lines: impl Stream<Item = Line> + Send + 'static) -> Response {
    let encode = |line| {
        let mut bytes = serde_json::to_vec(&line).unwrap_or_default();
        bytes.push(b'\n');
        Ok::<_, Infallible>(bytes)
    };
    (
        [(header::CONTENT_TYPE, MEDIA_TYPE)],
        Body::from_stream(lines.map(encode)),
    )
        .into_response()
}

/// The lines of a journal. The lease lasts as long as they do.
pub fn follow<E: Translate>(
    lease: Lease,
    events: Events<E, Async>,
) -> impl Stream<Item = Line> + Send {
    let step = async |state: Option<(Lease, Events<E, Async>, Joiner)>| {
        let (lease, mut events, mut joiner) = state?;
        let event = match events.receive().await {
            Ok(event) => event?,
            Err(error) => return Some((vec![Problem::from(error).into()], None)),
        };
        let mut lines = Vec::from_iter(
            event
                .translate(&mut joiner, &lease)
                .into_iter()
                .map(Line::from),
        );
        if let Some(last) = lines.last_mut().filter(|_| joiner.is_empty()) {
            last.position = Some(events.position());
        }
        Some((lines, Some((lease, events, joiner))))
    };
    stream::unfold(Some((lease, events, Joiner::default())), step).flat_map(stream::iter)
}

pub trait Translate: Send + 'static {
    fn translate(self, joiner: &mut Joiner, lease: &Lease) -> Vec<Event>;
}

impl Translate for ProcessEvent {
    fn translate(self, joiner: &mut Joiner, lease: &Lease) -> Vec<Event> {
        match self {
            Self::Stdout(bytes) => joiner.add(Output::Stdout, &bytes),
            Self::Stderr(bytes) => joiner.add(Output::Stderr, &bytes),
            Self::Ended(status) => joiner.end_with(Event::Ended {
                ending: status.into(),
                denied: Denial::list(lease.take_denials()),
            }),
            _ => joiner.end_with(Event::Missed),
        }
    }
}

impl Translate for CellEvent {
    fn translate(self, joiner: &mut Joiner, lease: &Lease) -> Vec<Event> {
        match self {
            Self::Began(number) => vec![Event::Began { number }],
            Self::Stdout(bytes) => joiner.add(Output::Stdout, &bytes),
            Self::Stderr(bytes) => joiner.add(Output::Stderr, &bytes),
            Self::Display(rich) => vec![Event::Display { forms: rich.into() }],
            Self::Value(rich) => vec![Event::Value { forms: rich.into() }],
            Self::Error(error) => vec![Event::Error(error.into())],
            Self::Ended(status) => joiner.end_with(Event::Finished {
                status: status.into(),
                denied: Denial::list(lease.take_denials()),
            }),
            _ => joiner.end_with(Event::Missed),
        }
    }
}

impl Translate for FileEvent {
    fn translate(self, _: &mut Joiner, _: &Lease) -> Vec<Event> {
        let (change, path) = match self {
            Self::Created(path) => (Change::Created, path),
            Self::Written(path) => (Change::Written, path),
            Self::Removed(path) => (Change::Removed, path),
            Self::MovedAway(path) => (Change::MovedAway, path),
            Self::AttributesChanged(path) => (Change::AttributesChanged, path),
            _ => return vec![Event::Missed],
        };
        let path = path.to_string_lossy().into();
        vec![Event::Changed { change, path }]
    }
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
        Event::Problem(problem.document()).into()
    }
}

impl From<Rich> for Forms {
    fn from(rich: Rich) -> Self {
        let encode = |(name, bytes): (&str, &[u8])| {
            let is_text = name.starts_with("text/")
                || ["json", "xml", "javascript"]
                    .iter()
                    .any(|end| name.ends_with(end));
            match is_text {
                true => (name.into(), String::from_utf8_lossy(bytes).into()),
                false => (name.into(), BASE64_STANDARD.encode(bytes)),
            }
        };
        Self(rich.forms().map(encode).collect())
    }
}

impl From<CellError> for Raised {
    fn from(error: CellError) -> Self {
        Self {
            name: error.name,
            value: error.value,
            traceback: error.traceback,
        }
    }
}

impl From<CellStatus> for CellFate {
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
