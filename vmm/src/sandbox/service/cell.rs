//! Code for a context, and its output.

use std::ffi::OsStr;
use std::time::Duration;

use spacelet_error::Result;
use spacelet_protocol::service::{self as protocol, JournalEntry, Request};

use super::bundle::BundleReader;
use super::cell_event::{CellEvent, CellStatus};
use super::client::Client;
use super::command::{check_size, millis};
use super::events::{Events, append_capped};
use super::rich::{CellError, Rich};
use crate::sandbox::mode::{Blocking, Mode};
use crate::sandbox::program::{Status, check_variables, set_variable};

const MAX_DISPLAYED_BYTES: usize = 64 << 20;

/// Up to 512 KiB of code for a [`Context`](crate::Context). A string converts to one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Cell(protocol::Cell);

impl Cell {
    /// A cell with no deadline.
    pub fn new(code: impl Into<String>) -> Self {
        Self(protocol::Cell {
            code: code.into(),
            env: Vec::new(),
            timeout_millis: None,
        })
    }

    /// Sets a variable for as long as the cell runs.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        set_variable(&mut self.0.env, name, value);
        self
    }

    /// Sets the time from its submission after which it is interrupted. If it ignores that for
    /// 10 s, its interpreter is killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout_millis = Some(millis(timeout));
        self
    }

    pub(super) fn request(self) -> Result<protocol::Cell> {
        check_variables(&self.0.env)?;
        check_size("the cell", &self.0).map(|()| self.0)
    }
}

impl From<&str> for Cell {
    fn from(code: &str) -> Self {
        Self::new(code)
    }
}

impl From<String> for Cell {
    fn from(code: String) -> Self {
        Self::new(code)
    }
}

/// A finished cell, with up to 16 MiB of each output stream and 64 MiB of displays.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CellOutput {
    /// How it ended.
    pub status: CellStatus,
    /// Which of its interpreter's cells it was, unless it never began.
    pub number: Option<u64>,
    /// Its standard output. Bytes that are not UTF-8 are replaced.
    pub stdout: String,
    /// Its standard error, likewise.
    pub stderr: String,
    /// What it displayed, and any values before its last.
    pub displays: Vec<Rich>,
    /// The value of its last expression, unless that was `None` or `undefined`.
    pub value: Option<Rich>,
    /// What it raised.
    pub error: Option<CellError>,
    /// Whether any of that is incomplete.
    pub truncated: bool,
}

/// A handle on a submitted cell. Dropping it leaves the cell running.
#[derive(Debug, Clone)]
pub struct Execution<M: Mode = Blocking> {
    pub(super) client: Client<M>,
    pub(super) id: u64,
}

impl<M: Mode> Execution<M> {
    /// Its id in this sandbox, which is not reused until a rewind, and is valid in the sandbox's copies too.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Follows it from a [position](Events::position), or with 0 from its start.
    pub fn events(&self, position: u64) -> M::Result<'_, Events<CellEvent, M>> {
        Events::follow(&self.client, self.id, position, decode)
    }

    /// Interrupts it if it runs, and cancels it if it is still queued. No other cell is touched.
    pub fn interrupt(&self) -> M::Result<'_, ()> {
        self.client.perform(Request::Stop(self.id))
    }
}

impl<M: Mode> Events<CellEvent, M> {
    /// Collects the events that are left, up to the cell's end.
    pub fn output(self) -> M::Result<'static, CellOutput> {
        M::drive(collect(self))
    }
}

#[derive(Default)]
struct Displays {
    kept: Vec<Rich>,
    bytes: usize,
}

impl Displays {
    /// Returns whether `rich` was dropped for lack of room.
    fn push(&mut self, rich: Rich) -> bool {
        let is_dropped = self.bytes + rich.size() > MAX_DISPLAYED_BYTES;
        if !is_dropped {
            self.bytes += rich.size();
            self.kept.push(rich);
        }
        is_dropped
    }
}

pub(super) async fn collect<M: Mode>(mut events: Events<CellEvent, M>) -> Result<CellOutput> {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let mut displays = Displays::default();
    let mut number = None;
    let mut value = None;
    let mut error = None;
    let mut truncated = false;
    let status = loop {
        match events.expect_event().await? {
            CellEvent::Began(count) => number = Some(count),
            CellEvent::Stdout(bytes) => truncated |= append_capped(&mut stdout, &bytes),
            CellEvent::Stderr(bytes) => truncated |= append_capped(&mut stderr, &bytes),
            CellEvent::Display(rich) => truncated |= displays.push(rich),
            // IPython can be set to show the value of every expression.
            CellEvent::Value(rich) => {
                if let Some(earlier) = value.replace(rich) {
                    truncated |= displays.push(earlier);
                }
            }
            CellEvent::Error(raised) => error = Some(raised),
            CellEvent::Missed => truncated = true,
            CellEvent::Ended(status) => break status,
        }
    };
    Ok(CellOutput {
        status,
        number,
        stdout: String::from_utf8_lossy(&stdout).into_owned(),
        stderr: String::from_utf8_lossy(&stderr).into_owned(),
        displays: displays.kept,
        value,
        error,
        truncated,
    })
}

pub(super) fn decode(entry: JournalEntry, bundles: &mut BundleReader) -> Option<CellEvent> {
    match entry {
        JournalEntry::Began(number) => Some(CellEvent::Began(number)),
        JournalEntry::Stdout(bytes) => Some(CellEvent::Stdout(bytes.into_vec())),
        JournalEntry::Stderr(bytes) => Some(CellEvent::Stderr(bytes.into_vec())),
        JournalEntry::Bundle(bundle, length) => bundles.begin(bundle, length),
        JournalEntry::BundleData(bytes) => bundles.add(&bytes),
        JournalEntry::Missed => Some(CellEvent::Missed),
        JournalEntry::Finished(status) => Some(CellEvent::Ended(match status {
            protocol::CellStatus::Succeeded => CellStatus::Succeeded,
            protocol::CellStatus::Failed => CellStatus::Failed,
            protocol::CellStatus::Interrupted => CellStatus::Interrupted,
            protocol::CellStatus::TimedOut => CellStatus::TimedOut,
            protocol::CellStatus::Died(status) => {
                CellStatus::InterpreterDied(Status::from_protocol(status))
            }
        })),
        JournalEntry::Exited(_) | JournalEntry::Changed(..) => None,
    }
}
