//! What a step prints, and why it failed.

use std::cell::RefCell;
use std::io::{self, Write};

use spacelet_error::printable;
use spacelet_image::cache::Progress;

use crate::{Outcome, Status};

const MAX_LINE_BYTES: usize = 1000;
const MAX_DENIALS_SHOWN: usize = 3;

pub(super) fn describe_failure(outcome: &Outcome, last_line: &str) -> String {
    let mut text = match outcome.status {
        Status::Exited(0) => "was denied a connection".into(),
        Status::Exited(code) => format!("ended with status {code}"),
        Status::Signaled(signal) => format!("got signal {signal}"),
        Status::TimedOut | Status::CpuTimedOut => "ran out of time".into(),
        Status::OutOfMemory => "was killed".into(),
    };
    if !last_line.is_empty() {
        text += &format!(", after: {last_line}");
    }
    if outcome.memory_ran_out {
        text += "; the steps' memory ran out";
    }
    if outcome.disk_full {
        text += "; the steps' disk is full";
    }
    let mut denials = Vec::from_iter(&outcome.denied);
    denials.sort_by_key(|denial| denial.unreachable);
    for denial in denials.iter().take(MAX_DENIALS_SHOWN) {
        text += &format!("; {denial}");
    }
    text
}

/// Reports a step's output line by line.
pub(super) struct LineReporter<'a> {
    partial_line: Vec<u8>,
    last: &'a RefCell<String>,
    progress: &'a dyn Fn(Progress),
}

impl<'a> LineReporter<'a> {
    pub(super) fn new(last: &'a RefCell<String>, progress: &'a dyn Fn(Progress)) -> Self {
        Self {
            partial_line: Vec::new(),
            last,
            progress,
        }
    }

    pub(super) fn end_line(&mut self) {
        let line = printable(
            String::from_utf8_lossy(&self.partial_line)
                .replace('\t', " ")
                .trim_end(),
        );
        self.partial_line.clear();
        if !line.is_empty() {
            self.last.replace(line.clone());
            (self.progress)(Progress::Output { line });
        }
    }
}

impl Write for LineReporter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            match byte {
                b'\n' | b'\r' => self.end_line(),
                _ if self.partial_line.len() < MAX_LINE_BYTES => self.partial_line.push(byte),
                _ => {}
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
