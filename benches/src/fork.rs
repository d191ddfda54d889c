//! How long a fork stops its parent, and how soon the child has a result.

use std::time::Instant;

use spacelet_vmm::{Sandbox, Template};

use crate::bench::{Bench, Setup};
use crate::contender::Times;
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

/// One timed fork.
struct Fork {
    generation: u32,
    times: Times,
    /// The bytes of memory that the parent had written.
    written: u64,
}

/// Times forks at the template's size of memory, and at another.
pub fn fork(setup: &Setup, forks: Forks) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    let mut sizes = vec![setup.memory, forks.other_memory];
    sizes.dedup();
    for memory in sizes {
        let size = format!("{} MiB", memory >> 20);
        bench.progress(&format!("timing forks of {size}"));
        let template = bench.retry(|| Ok(bench.builder().memory(memory).open()?))?;
        let run = || time_generations(&template, forks);
        let label = |fork: &Fork, measure| {
            let case = format!("{size}, generation {}", fork.generation);
            bench.label(System::Spacelet, &case, measure)
        };
        for _ in 0..bench.count(forks.runs, 50, 2) {
            for fork in bench.retry(run)? {
                for &(measure, time) in &fork.times.clocks {
                    bench.record_time(label(&fork, measure), time);
                }
                let written = fork.written as f64 / MIB as f64;
                bench.record_as("MiB", label(&fork, "memory that the parent wrote"), written);
            }
        }
        if let Some((traced, trace)) = bench.retry(|| bench.trace(run))? {
            for fork in traced {
                for &(measure, time) in &fork.times.clocks {
                    let exits = trace.count(fork.times.requested, time);
                    bench.record_exits(&label(&fork, measure), exits);
                }
            }
        }
    }
    Ok(bench.finish())
}

/// Each generation writes a new file in memory. A file on disk would be written back during a
/// sample.
fn time_generations(template: &Template, forks: Forks) -> Result<Vec<Fork>> {
    let mut timed = Vec::new();
    let mut parent = template.start()?;
    for generation in 1..=forks.generations {
        let contents = vec![generation as u8 | 1; forks.change as usize * MIB];
        parent.write_file(format!("/dev/shm/change-{generation}"), &contents[..])?;
        if generation == 1 || generation == forks.generations {
            timed.push(time_one(&parent, generation)?);
        }
        // Another child, since the timed child has used up its waiting interpreter.
        let child = parent.fork(1)?.remove(0);
        std::mem::replace(&mut parent, child).discard();
    }
    parent.discard();
    Ok(timed)
}

fn time_one(parent: &Sandbox, generation: u32) -> Result<Fork> {
    let requested = Instant::now();
    // The same as `fork`, except that it names the child's language, as the restore benchmark does.
    let copy = parent.to_template()?;
    let copy_time = requested.elapsed();
    let child = copy.sandbox().language(PYTHON.language).start()?;
    let first_result = spacelet::run(&child, &PYTHON, requested)?;
    let mut clocks = Vec::from_iter(parent.last_pause().map(|time| ("the parent's pause", time)));
    clocks.extend([("the whole copy", copy_time), (FIRST_RESULT, first_result)]);
    let written = parent.usage()?.memory;
    child.discard();
    Ok(Fork {
        generation,
        times: Times {
            requested,
            clocks,
            phases: Vec::new(),
        },
        written,
    })
}
