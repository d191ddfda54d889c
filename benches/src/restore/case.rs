//! What is kept of each sample, and under which name.

use std::time::Duration;

use crate::bench::Bench;
use crate::contender::{Contender, Times};
use crate::error::Result;
use crate::jobs::{Job, PROBE};
use crate::samples::{FIRST_RESULT, Label, RESTORE, TEARDOWN};

pub(super) struct Case {
    pub(super) name: String,
    /// The only clocks to keep, or else all.
    pub(super) clocks: Option<&'static [&'static str]>,
    pub(super) phases: bool,
}

impl Case {
    pub(super) fn detailed(job: Option<&Job>) -> Self {
        Self {
            name: job.map_or(PROBE, |job| job.name).into(),
            clocks: None,
            phases: true,
        }
    }

    pub(super) fn result_of(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            clocks: Some(&[FIRST_RESULT]),
            phases: false,
        }
    }

    pub(super) fn variant(job: Option<&Job>, variant: &str) -> Self {
        Self {
            name: format!("{}, {variant}", Self::detailed(job).name),
            clocks: Some(&[RESTORE, FIRST_RESULT]),
            phases: false,
        }
    }

    pub(super) fn record(&self, bench: &Bench, contender: &Contender, times: &Times) {
        for &(name, time) in &times.clocks {
            if self.clocks.is_none_or(|kept| kept.contains(&name)) {
                bench.record_time(self.label(bench, contender, name), time);
            }
        }
        for &(name, time) in times.phases.iter().filter(|_| self.phases) {
            let label = Label {
                phase: true,
                ..self.label(bench, contender, name)
            };
            bench.record_time(label, time);
        }
    }

    /// Takes one more `sample` of one or several sandboxes, and records the exits of all guests
    /// until the median of each clock.
    pub(super) fn count_exits(
        &self,
        bench: &Bench,
        contender: &Contender,
        sample: impl Fn() -> Result<Vec<Times>>,
    ) -> Result<()> {
        let Some((all, trace)) = bench.retry(|| bench.trace(&sample))? else {
            return Ok(());
        };
        let Some(first) = all.iter().min_by_key(|times| times.requested) else {
            return Ok(());
        };
        for (index, &(name, _)) in first.clocks.iter().enumerate() {
            if name == TEARDOWN {
                continue;
            }
            let mut lengths: Vec<Duration> =
                all.iter().map(|times| times.clocks[index].1).collect();
            lengths.sort_unstable();
            let exits = trace.count(first.requested, lengths[(lengths.len() - 1) / 2]);
            bench.record_exits(&self.label(bench, contender, name), exits);
        }
        Ok(())
    }

    fn label(&self, bench: &Bench, contender: &Contender, measure: &str) -> Label {
        Label {
            pool: contender.pool,
            ..bench.label(contender.system, &self.name, measure)
        }
    }
}
