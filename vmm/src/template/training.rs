//! Learns which pages a first program touches, so that workers can map them ahead.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use spacelet_error::{During, Error, Result, SnapshotProblem, printable};
use spacelet_machine::config::MAX_MEMORY;
use spacelet_machine::memory::WorkingSet;
use spacelet_machine::pages::{Pages, bytes_of, union};
use spacelet_worker::messages::Preparation;
use tracing::{debug, debug_span};

use crate::sandbox::working_sets::TRAINING_PROGRAMS;
use crate::{Language, Output, Program, Sandbox, Status, Template};

const FILE: &str = "working-sets";
const REHEARSAL_FILE: &str = "/etc/spacelet/rehearsal.py";
/// The magic and the version.
const HEADER: &[u8] = b"SPLTWSET\x01\0\0\0";
/// Bounds the prefaulting that a guest which misbehaves in training can cause in each later
/// sandbox.
const MAX_WRITTEN_PAGES: usize = 4096;
const MAX_TOUCHED_PAGES: usize = 16_384;
/// The limit for the first run, in which a worker reports each touched page with its neighbours.
const MAX_COARSE_PAGES: usize = 64 * MAX_TOUCHED_PAGES;
/// Ample even for an image that preloads much, on a software CPU.
const RUN_TIMEOUT: Duration = Duration::from_secs(480);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Why training failed.
pub(super) enum Failure {
    /// Sandboxes start from the snapshot, but a training run failed with this problem.
    Run(String),
    /// No sandbox can be expected to work.
    Fatal(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Failure {
    /// Classifies an error of a sandbox that has started.
    fn in_run(error: Error) -> Self {
        match error {
            Error::Stopped { .. } => Self::Fatal(error),
            other => Self::Run(other.to_string()),
        }
    }
}

/// Runs each training program twice, on templates from `open`: first to find the regions that it
/// touches, and then the exact pages. Stores the working sets in `folder`.
pub(super) fn train(
    folder: &Path,
    open: impl Fn(Vec<WorkingSet>) -> Result<Template>,
) -> Result<(), Failure> {
    let _span = debug_span!("train").entered();
    let untrained = open(Vec::new())?;
    let mut programs = TRAINING_PROGRAMS.map(|(language, code)| (language, code.to_owned()));
    if let Some(code) = read_rehearsal(&untrained)? {
        programs[0].1 = code;
    }
    let coarse_sets = record_working_sets(&untrained, &programs)?;
    let mut sets = record_working_sets(&open(coarse_sets)?, &programs)?;
    for set in &mut sets {
        set.written = union(single_pages(&set.written).take(MAX_WRITTEN_PAGES).collect());
        set.touched = union(single_pages(&set.touched).take(MAX_TOUCHED_PAGES).collect());
    }
    sets.push(WorkingSet {
        written: intersection(&sets[0].written, &sets[1].written),
        touched: intersection(&sets[0].touched, &sets[1].touched),
        huge_regions: Vec::new(),
    });
    let bytes = postcard::to_extend(&sets, HEADER.to_vec()).map_err(std::io::Error::other);
    Ok(bytes
        .and_then(|bytes| fs::write(folder.join(FILE), bytes))
        .during("store the working sets")?)
}

pub(crate) fn load(folder: &Path) -> Result<Vec<WorkingSet>> {
    let bytes = fs::read(folder.join(FILE)).during("read the working sets")?;
    let sets = bytes
        .strip_prefix(HEADER)
        .map(postcard::from_bytes::<Vec<WorkingSet>>);
    match sets {
        Some(Ok(sets))
            if sets
                .iter()
                .all(|set| is_within_limits(set, MAX_TOUCHED_PAGES)) =>
        {
            Ok(sets)
        }
        _ => Err(SnapshotProblem::Damaged(FILE.into()).into()),
    }
}

/// Whether each list has at most `max_pages`, all within a guest's memory. The zygote visits each
/// page.
fn is_within_limits(set: &WorkingSet, max_pages: usize) -> bool {
    [&set.written, &set.touched].into_iter().all(|runs| {
        runs.iter().map(Pages::len).sum::<usize>() <= max_pages
            && runs
                .iter()
                .all(|run| !run.is_empty() && bytes_of(run).end <= MAX_MEMORY)
    })
}

/// The image's example of a typical first Python program, if it has one.
fn read_rehearsal(template: &Template) -> Result<Option<String>, Failure> {
    let script = format!("[ ! -e {REHEARSAL_FILE} ] || echo \"$(<{REHEARSAL_FILE})\"");
    let output = run(&template.start()?, Language::Bash, &script)?;
    let code = output.and_then(|output| String::from_utf8(output.stdout).ok());
    Ok(code.filter(|code| !code.trim().is_empty()))
}

/// The working set of each program. It is empty for a language that the image lacks.
fn record_working_sets(
    template: &Template,
    programs: &[(Language, String)],
) -> Result<Vec<WorkingSet>, Failure> {
    let mut sets = Vec::new();
    for (index, (language, code)) in (0..).zip(programs) {
        let sandbox = template
            .sandbox()
            .restore_with(Preparation::Isolate(index))?;
        let worker = sandbox.worker();
        let page_map = worker.page_map().map_err(Failure::in_run)?;
        if run(&sandbox, *language, code)?.is_none() {
            sets.push(WorkingSet::default());
            continue;
        }
        let set = worker.working_set(&page_map).map_err(Failure::in_run)?;
        if !is_within_limits(&set, MAX_COARSE_PAGES) {
            return Err(Failure::Run(format!(
                "the {language:?} program touched too much memory"
            )));
        }
        debug!(
            ?language,
            ranges = set.touched.len(),
            "recorded a working set"
        );
        sets.push(set);
    }
    Ok(sets)
}

/// Runs `code`, which must succeed. `None` if the image has no interpreter for it.
fn run(sandbox: &Sandbox, language: Language, code: &str) -> Result<Option<Output>, Failure> {
    let program = Program::code(language, code)
        .timeout(RUN_TIMEOUT)
        .output_limit(MAX_OUTPUT_BYTES);
    let output = match sandbox.run(&program) {
        Err(Error::Guest {
            kind: ErrorKind::NotFound,
            ..
        }) => return Ok(None),
        result => result.map_err(Failure::in_run)?,
    };
    let ending = match output.outcome.status {
        Status::Exited(0) => return Ok(Some(output)),
        Status::Exited(status) => format!("exited with status {status}"),
        Status::Signaled(signal) => format!("was killed by signal {signal}"),
        Status::TimedOut => "timed out".into(),
        Status::OutOfMemory => "ran out of memory".into(),
    };
    let mut problem = format!("the {language:?} program {ending}");
    let stderr = String::from_utf8_lossy(&output.stderr);
    if let Some(line) = stderr.trim_end().lines().last() {
        problem += &format!(", after: {}", printable(line));
    }
    Err(Failure::Run(problem))
}

fn single_pages(runs: &[Pages]) -> impl Iterator<Item = Pages> {
    runs.iter().cloned().flatten().map(|page| page..page + 1)
}

fn intersection(left: &[Pages], right: &[Pages]) -> Vec<Pages> {
    let right = BTreeSet::from_iter(right.iter().cloned().flatten());
    union(Vec::from_iter(
        single_pages(left).filter(|page| right.contains(&page.start)),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_that_training_cannot_have_made_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let loads = |run: Pages| {
            let touched = vec![0..1, run];
            let sets = vec![WorkingSet {
                touched,
                ..WorkingSet::default()
            }];
            let bytes = postcard::to_extend(&sets, HEADER.to_vec()).unwrap();
            fs::write(folder.path().join(FILE), bytes).unwrap();
            load(folder.path()).is_ok()
        };
        let runs = [2..16_385, 2..16_386, u32::MAX - 1..u32::MAX, 5..5];
        assert_eq!(runs.map(loads), [true, false, false, false]);
    }

    #[test]
    fn an_intersection_comes_in_the_fewest_runs() {
        let common = intersection(&[0..4, 6..9, 20..21], &[1..3, 3..7, 8..12]);
        assert_eq!(common, [1..4, 6..7, 8..9]);
    }
}
