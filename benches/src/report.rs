//! The figures, for JSON and for people.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What kind of time was measured.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    /// Real time on this machine.
    Native,
    /// A model: 1 ns for each instruction, of host and guest together.
    Counted,
    /// Real time, on a software CPU.
    Emulated,
}

/// What ran in the VM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guest {
    /// The real template.
    Linux,
    /// A few instructions, in a machine of the same size and devices.
    Probe,
}

/// The distribution of one clock's samples.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    p50_ms: f64,
    p99_ms: f64,
    samples: usize,
}

impl Summary {
    /// Nearest-rank percentiles, so each figure is a time that was measured.
    pub(crate) fn of(samples: impl IntoIterator<Item = Duration>) -> Option<Self> {
        let mut sorted = Vec::from_iter(samples);
        sorted.sort_unstable();
        let percentile = |percent: usize| {
            let rank = (sorted.len() * percent).div_ceil(100);
            Some(sorted[rank.checked_sub(1)?].as_micros() as f64 / 1000.0)
        };
        Some(Self {
            p50_ms: percentile(50)?,
            p99_ms: percentile(99)?,
            samples: sorted.len(),
        })
    }
}

/// One system's clocks, on one kind of time and guest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub(crate) system: String,
    pub(crate) clock: Clock,
    pub(crate) guest: Guest,
    /// Whether anything was made for a sandbox ahead of its request.
    pub(crate) pool: bool,
    pub(crate) restore: Option<Summary>,
    pub(crate) first_reply: Option<Summary>,
    pub(crate) first_result: Option<Summary>,
    pub(crate) cold_boot: Option<Summary>,
}

impl Run {
    pub(crate) fn new(clock: Clock, guest: Guest) -> Self {
        Self {
            system: "spacelet".into(),
            clock,
            guest,
            pool: false,
            restore: None,
            first_reply: None,
            first_result: None,
            cold_boot: None,
        }
    }
}

/// All that one benchmark measured.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// In the order of measuring.
    pub runs: Vec<Run>,
}

impl fmt::Display for Run {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let clock = match self.clock {
            Clock::Native => "native time",
            Clock::Counted => "counted time (1 ns per instruction; a model, not a hardware time)",
            Clock::Emulated => "emulated time (a software CPU; not a hardware time)",
        };
        let guest = match self.guest {
            Guest::Linux => "Linux guest",
            Guest::Probe => "probe guest (this KVM cannot run Linux)",
        };
        writeln!(out, "{guest}, {clock}")?;
        writeln!(
            out,
            "  {:<12} {:>10} {:>10} {:>8}",
            "", "p50 ms", "p99 ms", "samples"
        )?;
        let rows = [
            ("restore", self.restore),
            ("first reply", self.first_reply),
            ("first result", self.first_result),
            ("cold boot", self.cold_boot),
        ];
        rows.into_iter()
            .try_for_each(|(name, summary)| match summary {
                Some(Summary {
                    p50_ms,
                    p99_ms,
                    samples,
                }) => {
                    writeln!(
                        out,
                        "  {name:<12} {p50_ms:>10.2} {p99_ms:>10.2} {samples:>8}"
                    )
                }
                None => writeln!(out, "  {name:<12} {:>10} {:>10} {:>8}", "-", "-", 0),
            })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&Vec::from_iter(self.runs.iter().map(Run::to_string)).join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |count| {
            let summary = Summary::of((1..=count).rev().map(Duration::from_millis));
            summary.map(|summary| (summary.p50_ms, summary.p99_ms))
        };
        assert_eq!(of(200), Some((100.0, 198.0)));
        assert_eq!(of(5), Some((3.0, 5.0)));
        assert_eq!(of(1), Some((1.0, 1.0)));
        assert_eq!(of(0), None);
    }
}
