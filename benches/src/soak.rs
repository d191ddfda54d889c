//! Whether thousands of sandboxes leave anything behind.

use std::path::Path;
use std::thread;
use std::time::Duration;

use spacelet_vmm::host::proc_field;

use crate::bench::{Bench, Setup};
use crate::error::{Error, Result};
use crate::host::{descendants, listing};
use crate::jobs::PYTHON;
use crate::restore::Sources;
use crate::samples::{Guest, Series, System};

const AT_ONCE: u32 = 2;
/// The first is the baseline, by which the allocator and the thread pools have grown.
const ROUNDS: u32 = 10;
/// For the host to reap the last workers.
const SETTLING: Duration = Duration::from_secs(1);
/// What is counted, its unit, and how far it may rise.
const MEASURES: [(&str, &str, u64); 5] = [
    ("processes", "count", 0),
    ("threads", "count", 0),
    ("descriptors", "count", 0),
    ("files", "count", 0),
    ("memory", "KiB", 1024),
];

/// Starts, uses and discards at least `cycles` sandboxes. It fails if any count has grown.
pub fn soak(setup: &Setup, cycles: Option<u32>) -> Result<Vec<Series>, Error> {
    // In a state folder of its own, so that no other process adds files.
    let bench = Bench::new(setup, true)?;
    let sources = Sources::new(&bench);
    let job = (setup.guest == Guest::Linux).then_some(&PYTHON);
    let ours = sources.restoring(job)?.swap_remove(0);
    let per_round = bench.count(cycles, 10_000, 2000).div_ceil(ROUNDS);
    let mut baseline = None;
    for round in 1..=ROUNDS {
        ours.rate(AT_ONCE, per_round)?;
        thread::sleep(SETTLING);
        let (done, counts) = (round * per_round, census(bench.own_folder()));
        (setup.progress)(&format!("{done} of {} cycles are done", ROUNDS * per_round));
        let first = *baseline.get_or_insert(counts);
        for (index, (measure, unit, slack)) in MEASURES.into_iter().enumerate() {
            let (from, to) = (first[index], counts[index]);
            if to > from + slack {
                return Err(Error::Leak {
                    measure,
                    from,
                    to,
                    cycles: done,
                });
            }
            if round == 1 || round == ROUNDS {
                let label = bench.label(System::Spacelet, &format!("after {done} cycles"), measure);
                bench.record_as(unit, label, to as f64);
            }
        }
    }
    Ok(bench.finish())
}

/// The [`MEASURES`], over this process and all that it has started.
fn census(state: Option<&Path>) -> [u64; 5] {
    let mut family = descendants(std::process::id());
    family.push(std::process::id());
    let sum = |count: &dyn Fn(u32) -> Option<u64>| family.iter().filter_map(|&it| count(it)).sum();
    let status = |pid: u32, name: &str| {
        let value = proc_field(format!("/proc/{pid}/status"), name)?;
        value.split(' ').next()?.parse().ok()
    };
    [
        family.len() as u64,
        sum(&|pid| status(pid, "Threads")),
        // Only root may list a jailed process's.
        sum(&|pid| Some(listing(format!("/proc/{pid}/fd")).count() as u64)),
        state.map_or(0, files_under),
        sum(&|pid| status(pid, "RssAnon")),
    ]
}

fn files_under(folder: &Path) -> u64 {
    listing(folder)
        .map(|entry| 1 + files_under(&entry.path()))
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_census_sees_files_at_any_depth_and_this_process() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("a")).unwrap();
        std::fs::write(folder.path().join("a/b"), "").unwrap();
        let [processes, threads, descriptors, files, memory] = census(Some(folder.path()));
        assert_eq!(files, 2);
        assert!(processes >= 1 && threads >= processes && descriptors >= 3 && memory > 0);
    }
}
