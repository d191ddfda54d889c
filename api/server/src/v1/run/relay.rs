//! Passes a run's output from its thread to a streamed response.

use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout_at;

use crate::Result;
use crate::report::Report;
use crate::sync::lock;
use crate::v1::events::{Event, Line};
use crate::v1::output::{OutputDecoder, OutputStream};

/// How long after the program's timeout a client may still read its output.
const READER_GRACE_PERIOD: Duration = Duration::from_secs(30);
const MAX_QUEUED_LINES: usize = 8;

pub struct OutputRelay {
    lines: mpsc::Sender<Line>,
    deadline: Instant,
    decoder: Mutex<OutputDecoder>,
}

/// The program's standard output or error, as a writer.
pub struct RelayWriter<'a>(pub &'a OutputRelay, pub OutputStream);

impl OutputRelay {
    /// For a program with this `timeout`.
    pub fn new(timeout: Duration) -> (Self, mpsc::Receiver<Line>) {
        let (lines, receiver) = mpsc::channel(MAX_QUEUED_LINES);
        let relay = Self {
            lines,
            deadline: Instant::now() + timeout + READER_GRACE_PERIOD,
            decoder: Mutex::default(),
        };
        (relay, receiver)
    }

    fn send(&self, events: Vec<Event>) -> io::Result<()> {
        for event in events {
            let sending =
                async { timeout_at(self.deadline.into(), self.lines.send(event.into())).await };
            Handle::current()
                .block_on(sending)?
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }

    pub fn finish(&self, result: Result<Report>) {
        let last = match result {
            Ok(report) => Event::Result(report.into()),
            Err(problem) => Event::Problem(problem.into()),
        };
        _ = self.send(lock(&self.decoder).end_with(last));
    }
}

impl Write for RelayWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(relay, output) = self;
        relay
            .send(lock(&relay.decoder).add(*output, bytes))
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
