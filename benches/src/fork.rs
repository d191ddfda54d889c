//! How long a fork stops its parent, and how soon the child has a result.

use std::time::{Duration, Instant};

use spacelet_vmm::{Sandbox, Template};

use crate::bench::{Bench, Setup};
use crate::error::{Error, Result};
use crate::jobs::PYTHON;
use crate::samples::{FIRST_RESULT, Series, System};
use crate::spacelet;

const MIB: usize = 1 << 20;

/// What to fork.
#[derive(Debug, Clone, Copy)]
pub struct Forks {
    /// How many chains of forks to time.
    pub runs: Option<u32>,
    /// How many MiB each parent writes.
    pub change: u32,
    /// The length of each chain. Its first and last forks are timed.
    pub generations: u32,
    /// A second size of memory to measure, in bytes.
    pub other_memory: u64,
}

/// Times forks at the template's size of memory, and at another.
pub fn fork(setup: &Setup, forks: Forks) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    let mut sizes = vec![setup.memory, forks.other_memory];
    sizes.dedup();
    for memory in sizes {
        let size = format!("{} MiB", memory >> 20);
        (setup.progress)(&format!("timing forks of {size}"));
        let template = bench.builder().memory(memory).open()?;
        for _ in 0..bench.count(forks.runs, 50, 2) {
            time_generations(&bench, &template, forks, &size)?;
        }
    }
    Ok(bench.finish())
}

/// Each generation writes a new file in memory. A file on disk would be written back during a
/// sample.
fn time_generations(bench: &Bench, template: &Template, forks: Forks, size: &str) -> Result<()> {
    let mut parent = template.start()?;
    for generation in 1..=forks.generations {
        let contents = vec![generation as u8 | 1; forks.change as usize * MIB];
        parent.write_file(format!("/dev/shm/change-{generation}"), &contents[..])?;
        if generation == 1 || generation == forks.generations {
            time_one(bench, &parent, &format!("{size}, generation {generation}"))?;
        }
        // Another child, since the timed child has used up its waiting interpreter.
        let child = parent.fork(1)?.remove(0);
        std::mem::replace(&mut parent, child).discard();
    }
    parent.discard();
    Ok(())
}

fn time_one(bench: &Bench, parent: &Sandbox, case: &str) -> Result<()> {
    let requested = Instant::now();
    // The same as `fork`, except that it names the child's language, as the restore benchmark does.
    let copy = parent.to_template()?;
    let copy_time = requested.elapsed();
    let child = copy.sandbox().language(PYTHON.language).start()?;
    let first_result = spacelet::run(&child, &PYTHON, requested)?;
    let label = |measure| bench.label(System::Spacelet, case, measure);
    let record =
        |measure, time: Duration| bench.record(label(measure), time.as_secs_f64() * 1000.0);
    if let Some(pause) = parent.last_pause() {
        record("the parent's pause", pause);
    }
    record("the whole copy", copy_time);
    record(FIRST_RESULT, first_result);
    let written = parent.usage()?.memory as f64 / MIB as f64;
    bench.record_as("MiB", label("memory that the parent wrote"), written);
    child.discard();
    Ok(())
}
