//! Whether thousands of sandboxes leave anything behind.

use std::path::Path;
use std::thread;
use std::time::Duration;

use procfs::process::Process;
use walkdir::WalkDir;

use crate::bench::{Bench, Setup};
use crate::error::{Error, Result};
use crate::jobs::PYTHON;
use crate::processes::descendants;
use crate::restore::Snapshots;
use crate::samples::{Guest, Series, System};

const AT_ONCE: u32 = 2;
/// The first round is the baseline. By its end the allocator and the thread pools have grown.
const ROUNDS: u32 = 10;
/// Time for the host to reap the last workers.
const SETTLE_TIME: Duration = Duration::from_secs(1);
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
    let snapshots = Snapshots::new(&bench);
    let job = (setup.guest == Guest::Linux).then_some(&PYTHON);
    let contender = snapshots.restoring(job)?.swap_remove(0);
    let per_round = bench.count(cycles, 10_000, 2000).div_ceil(ROUNDS);
    let mut baseline = None;
    for round in 1..=ROUNDS {
        contender.rate(AT_ONCE, per_round)?;
        thread::sleep(SETTLE_TIME);
        let done = round * per_round;
        let counts = count_resources(bench.staging_folder());
        bench.progress(&format!("{done} of {} cycles are done", ROUNDS * per_round));
        let first = *baseline.get_or_insert(counts);
        for (index, (measure, unit, tolerance)) in MEASURES.into_iter().enumerate() {
            let count = counts[index];
            if count > first[index] + tolerance {
                return Err(Error::Leak {
                    measure,
                    from: first[index],
                    to: count,
                    cycles: done,
                });
            }
            if round == 1 || round == ROUNDS {
                let label = bench.label(System::Spacelet, &format!("after {done} cycles"), measure);
                bench.record_as(unit, label, count as f64);
            }
        }
    }
    Ok(bench.finish())
}

/// The [`MEASURES`], over this process and all that it has started.
fn count_resources(state: Option<&Path>) -> [u64; 5] {
    let mut pids = descendants(std::process::id());
    pids.push(std::process::id());
    let sum = |count: fn(Process) -> Option<u64>| {
        pids.iter()
            .filter_map(|&pid| count(Process::new(pid as i32).ok()?))
            .sum()
    };
    let files = state
        .iter()
        .flat_map(|folder| WalkDir::new(folder).min_depth(1));
    [
        pids.len() as u64,
        sum(|process| Some(process.status().ok()?.threads)),
        // Only root may list a jailed process's descriptors.
        sum(|process| Some(process.fd().ok()?.count() as u64)),
        files.count() as u64,
        sum(|process| process.status().ok()?.rssanon),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_include_files_at_any_depth_and_this_process() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("a")).unwrap();
        std::fs::write(folder.path().join("a/b"), "").unwrap();
        let [processes, threads, descriptors, files, memory] = count_resources(Some(folder.path()));
        assert_eq!(files, 2);
        assert!(processes >= 1 && threads >= processes && descriptors >= 3 && memory > 0);
    }
}
