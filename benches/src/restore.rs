//! Times sandboxes, one after another, from the request to the first result.

use std::time::{Duration, Instant};

use spacelet_vmm::internal::{self, ColdTemplate};
use spacelet_vmm::{Language, Program, Sandbox, Status, TemplateBuilder};

use crate::{Clock, Guest, Run, Summary};

/// Why a benchmark has no figures.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A sandbox failed.
    #[error(transparent)]
    Sandbox(#[from] spacelet_vmm::Error),
    /// A sandbox ran, but not to the right result.
    #[error("print(1+1) went wrong: {0}")]
    WrongResult(String),
}

/// How many samples to take. Each series first has one more, which fills the page cache.
#[derive(Debug, Clone, Copy)]
pub struct Counts {
    /// Of restores.
    pub restores: u32,
    /// Of boots with no snapshot.
    pub cold_boots: u32,
}

/// Measures all four clocks with the real template.
pub fn linux(builder: &TemplateBuilder, clock: Clock, counts: Counts) -> Result<Run, Error> {
    let template = builder.open()?;
    let restores = series(counts.restores, || {
        let start = Instant::now();
        let sandbox = template.start()?;
        let first_result = first_result(&sandbox, start)?;
        let timings = sandbox.timings()?;
        internal::discard(sandbox);
        Ok((timings, first_result))
    })?;
    let mut cold = ColdTemplate::open(builder)?;
    let cold_boots = series(counts.cold_boots, || {
        let start = Instant::now();
        let sandbox = cold.start()?;
        let first_result = first_result(&sandbox, start)?;
        internal::discard(sandbox);
        Ok(first_result)
    })?;
    Ok(Run {
        restore: Summary::of(restores.iter().map(|(timings, _)| timings.restore)),
        first_reply: Summary::of(
            restores
                .iter()
                .filter_map(|(timings, _)| timings.first_reply),
        ),
        first_result: Summary::of(restores.iter().map(|(_, result)| *result)),
        cold_boot: Summary::of(cold_boots),
        ..Run::new(clock, Guest::Linux)
    })
}

/// Measures the restore clock natively with the probe guest, for a KVM that can't run Linux.
pub fn probe(builder: &TemplateBuilder, counts: Counts) -> Result<Run, Error> {
    let template = internal::probe_template(builder)?;
    let restores = series(counts.restores, || {
        let sandbox = template.start()?;
        let restore = sandbox.timings()?.restore;
        internal::discard(sandbox);
        Ok(restore)
    })?;
    Ok(Run {
        restore: Summary::of(restores),
        ..Run::new(Clock::Native, Guest::Probe)
    })
}

fn series<T>(count: u32, mut sample: impl FnMut() -> Result<T, Error>) -> Result<Vec<T>, Error> {
    if count > 0 {
        sample()?;
    }
    (0..count).map(|_| sample()).collect()
}

fn first_result(sandbox: &Sandbox, start: Instant) -> Result<Duration, Error> {
    let output = sandbox.run(&Program::code(Language::Python, "print(1+1)"))?;
    let elapsed = start.elapsed();
    if output.outcome.status != Status::Exited(0) || output.stdout != b"2\n" {
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        return Err(Error::WrongResult(format!(
            "{:?}, {stdout:?}, {stderr:?}",
            output.outcome.status
        )));
    }
    Ok(elapsed)
}
