//! Sends a process's, a cell's or a watch's events as a stream of JSON lines.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use spacelet_vmm::{Async, CellEvent, Events, FileEvent, ProcessEvent};
use utoipa::IntoParams;

use super::events::{Change, Event, Line};
use super::output::{OutputDecoder, OutputStream};
use crate::Problem;
use crate::core::Lease;
use crate::report::Denial;

/// The media type of a stream of [`Line`]s.
pub const EVENT_STREAM_TYPE: &str = "application/x-ndjson";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FollowParams {
    /// The `position` of the last line that was received. The default is the start.
    #[serde(default)]
    pub position: u64,
}

/// Whether the request's `Accept` asks for a stream.
pub fn is_requested(headers: &HeaderMap) -> bool {
    headers.get_all(header::ACCEPT).into_iter().any(|value| {
        value
            .to_str()
            .is_ok_and(|text| text.contains(EVENT_STREAM_TYPE))
    })
}

pub fn respond(lines: impl Stream<Item = impl Serialize> + Send + 'static) -> Response {
    let encode = |line| {
        let mut bytes = serde_json::to_vec(&line).unwrap_or_default();
        bytes.push(b'\n');
        Ok::<_, Infallible>(bytes)
    };
    (
        [(header::CONTENT_TYPE, EVENT_STREAM_TYPE)],
        Body::from_stream(lines.map(encode)),
    )
        .into_response()
}

/// Like [`respond`], with a first line that gives the id of the process or the cell.
pub fn respond_started(id: u64, lines: impl Stream<Item = Line> + Send + 'static) -> Response {
    respond(stream::iter([Event::Started { id }.into()]).chain(lines))
}

/// Turns the guest's events into lines, and holds the lease until the last line.
pub fn follow<E: IntoEvents>(
    lease: Lease,
    events: Events<E, Async>,
) -> impl Stream<Item = Line> + Send {
    let step = async |state: Option<(Lease, Events<E, Async>, OutputDecoder)>| {
        let (lease, mut events, mut decoder) = state?;
        let event = match events.receive().await {
            Ok(event) => event?,
            Err(error) => return Some((vec![Problem::from(error).into()], None)),
        };
        let mut lines = Vec::from_iter(
            event
                .into_events(&mut decoder, &lease)
                .into_iter()
                .map(Line::from),
        );
        // A client that resumed from a position inside a character would lose that character's start.
        if decoder.is_empty()
            && let Some(last) = lines.last_mut()
        {
            last.position = Some(events.position());
        }
        Some((lines, Some((lease, events, decoder))))
    };
    stream::unfold(Some((lease, events, OutputDecoder::default())), step).flat_map(stream::iter)
}

/// An event of the library's that becomes events of the API.
pub trait IntoEvents: Send + 'static {
    fn into_events(self, decoder: &mut OutputDecoder, lease: &Lease) -> Vec<Event>;
}

impl IntoEvents for ProcessEvent {
    fn into_events(self, decoder: &mut OutputDecoder, lease: &Lease) -> Vec<Event> {
        match self {
            Self::Stdout(bytes) => decoder.add(OutputStream::Stdout, &bytes),
            Self::Stderr(bytes) => decoder.add(OutputStream::Stderr, &bytes),
            Self::Ended(status) => decoder.end_with(Event::Ended {
                ending: status.into(),
                denied: Denial::list(lease.take_denials()),
            }),
            _ => decoder.end_with(Event::Missed),
        }
    }
}

impl IntoEvents for CellEvent {
    fn into_events(self, decoder: &mut OutputDecoder, lease: &Lease) -> Vec<Event> {
        match self {
            Self::Began(number) => vec![Event::Began { number }],
            Self::Stdout(bytes) => decoder.add(OutputStream::Stdout, &bytes),
            Self::Stderr(bytes) => decoder.add(OutputStream::Stderr, &bytes),
            Self::Display(rich) => vec![Event::Display { forms: rich.into() }],
            Self::Value(rich) => vec![Event::Value { forms: rich.into() }],
            Self::Error(error) => vec![Event::Error(error.into())],
            Self::Ended(status) => decoder.end_with(Event::Finished {
                status: status.into(),
                denied: Denial::list(lease.take_denials()),
            }),
            _ => decoder.end_with(Event::Missed),
        }
    }
}

impl IntoEvents for FileEvent {
    fn into_events(self, _: &mut OutputDecoder, _: &Lease) -> Vec<Event> {
        let (change, path) = match self {
            Self::Created(path) => (Change::Created, path),
            Self::Written(path) => (Change::Written, path),
            Self::Removed(path) => (Change::Removed, path),
            Self::MovedAway(path) => (Change::MovedAway, path),
            Self::AttributesChanged(path) => (Change::AttributesChanged, path),
            _ => return vec![Event::Missed],
        };
        vec![Event::Changed {
            change,
            path: path.to_string_lossy().into(),
        }]
    }
}
