//! Counts VM exits and second-level faults, from the tracepoints of the emulated host's KVM.
//!
//! Tracing takes instructions, so it is on only for samples whose times are not kept.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::time::{ClockId, clock_gettime};

use crate::error::{During, Result};
use crate::samples::Exits;

const TRACEFS: &str = "/sys/kernel/tracing";
const EXIT_EVENT: &str = "events/kvm/kvm_exit";
const FAULT_EVENT: &str = "events/kvm/kvm_page_fault";
/// The buffer holds about half a million events. The raw format gives nanoseconds.
const SETTINGS: [(&str, &str); 4] = [
    ("buffer_size_kb", "32768"),
    ("trace_clock", "mono"),
    ("options/raw", "1"),
    ("options/record-cmd", "0"),
];
const ACTION: &str = "trace KVM's exits";

/// It takes over the tracing of the whole machine, so it is only for the emulated host.
pub(crate) struct ExitTracer {
    exit_id: String,
    fault_id: String,
}

/// When each exit and each fault happened, in any VM.
#[derive(Default)]
pub(crate) struct ExitTrace {
    exits: Vec<Instant>,
    faults: Vec<Instant>,
}

impl ExitTracer {
    pub(crate) fn new() -> Result<Self> {
        for (name, value) in SETTINGS {
            fs::write(path(name), value).during(ACTION)?;
        }
        let id = |event| {
            let text = fs::read_to_string(path(event).join("id")).during(ACTION);
            text.map(|text| text.trim().to_owned())
        };
        Ok(Self {
            exit_id: id(EXIT_EVENT)?,
            fault_id: id(FAULT_EVENT)?,
        })
    }

    pub(crate) fn trace<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, ExitTrace)> {
        fs::write(path("trace"), "").during(ACTION)?;
        set_enabled("1")?;
        let result = work();
        set_enabled("0")?;
        Ok((result?, self.read().during(ACTION)?))
    }

    fn read(&self) -> io::Result<ExitTrace> {
        let stats = fs::read_to_string(path("per_cpu/cpu0/stats"))?;
        if !stats.lines().any(|line| line == "overrun: 0") {
            return Err(io::Error::other("there were more than the buffer holds"));
        }
        let now = clock_gettime(ClockId::Monotonic);
        let clock_start = Instant::now() - Duration::try_from(now).map_err(io::Error::other)?;
        Ok(self.parse(&fs::read_to_string(path("trace"))?, clock_start))
    }

    /// An event's line is `PID CPU NANOSECONDS type: ID`.
    fn parse(&self, text: &str, clock_start: Instant) -> ExitTrace {
        let mut trace = ExitTrace::default();
        for line in text.lines() {
            let mut words = line.split_ascii_whitespace();
            let Some(Ok(nanos)) = words.nth(2).map(str::parse) else {
                continue;
            };
            let time = clock_start + Duration::from_nanos(nanos);
            match words.last() {
                Some(id) if id == self.exit_id => trace.exits.push(time),
                Some(id) if id == self.fault_id => trace.faults.push(time),
                _ => {}
            }
        }
        trace
    }
}

impl ExitTrace {
    /// Counts those within `length` from `start`.
    pub(crate) fn count(&self, start: Instant, length: Duration) -> Exits {
        let span = start..=start + length;
        let count = |times: &[Instant]| times.iter().filter(|time| span.contains(*time)).count();
        Exits {
            exits: count(&self.exits),
            faults: count(&self.faults),
        }
    }
}

fn path(name: &str) -> PathBuf {
    Path::new(TRACEFS).join(name)
}

fn set_enabled(value: &str) -> Result<()> {
    [EXIT_EVENT, FAULT_EVENT]
        .into_iter()
        .try_for_each(|event| fs::write(path(event).join("enable"), value))
        .during(ACTION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_events_within_the_span_are_counted() {
        let tracer = ExitTracer {
            exit_id: "71".into(),
            fault_id: "7".into(),
        };
        let text = "# tracer: nop\n\
                    9 0 99 type: 71\n9 0 100 type: 71\n9 0 101 type: 7\n9 0 102 type: 8\n\
                    9 0 150 type: 71\n9 0 151 type: 7\n";
        let start = Instant::now();
        let nanos = Duration::from_nanos;
        let counts = tracer
            .parse(text, start)
            .count(start + nanos(100), nanos(50));
        assert_eq!([counts.exits, counts.faults], [2, 1]);
    }
}
