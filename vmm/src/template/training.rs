//! Learns which pages a sandbox's first work touches, so that the guest can move them together and
//! workers can copy and map them ahead.

use std::io::ErrorKind;
use std::time::Duration;

use spacelet_error::{Error, Result, printable};
use spacelet_machine::arch::page_frame;
use spacelet_machine::memory::WorkingSet;
use spacelet_machine::pages::{Pages, count, difference, intersection, union};
use spacelet_worker::messages::Preparation;
use tracing::{debug, debug_span};

use super::training_programs;
use super::working_set_file::{MAX_TOUCHED_PAGES, is_within_limits};
use crate::sandbox::working_sets::Workload;
use crate::{Cell, Command, Language, Output, Program, Sandbox, Status, Template};

const REHEARSAL_FILE: &str = "/etc/spacelet/rehearsal.py";
const CELL: &str = "import json, math\nvalues = [1, 2.5]\nprint(values)\nlen(values)";
const SHELL_COMMAND: &str = "ls; python3 -c 'print(6 * 7)'";
const MAX_WRITTEN_PAGES: usize = 4096;
/// The limit for the first pass, in which a worker reports each touched page with its neighbours.
const MAX_COARSE_PAGES: usize = 64 * MAX_TOUCHED_PAGES;
/// Ample even for an image that preloads much, on a software CPU.
const RUN_TIMEOUT: Duration = Duration::from_secs(480);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// The workloads whose written pages the guest moves together. A page goes with the first group
/// that writes it. The first group also gets a sandbox's first allocations.
const GROUPS: [&[Workload]; 5] = [
    &[Workload::Python, Workload::Bash, Workload::Process],
    &[Workload::JavaScript],
    &[Workload::PythonImports],
    &[Workload::Cell],
    &[Workload::JavaScriptImports],
];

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

/// The work that one sandbox does in training.
enum Job {
    /// A program that has to succeed, if the image has its interpreter.
    Required(Language, String),
    /// A program that needs modules or tools which an image may lack.
    Optional(Language, &'static str),
    Cell(String),
    Process,
}

/// The pages of one workload's jobs.
#[derive(Clone, Default)]
struct RecordedSets {
    any: WorkingSet,
    /// Leaves out the pages that only one of the optional programs touched.
    likely: WorkingSet,
}

/// The result of a first pass over the training jobs.
pub(super) struct Training {
    jobs: Vec<(Workload, Job)>,
    /// For each workload, the exact pages that it wrote, and those that it read with their
    /// neighbours.
    coarse_sets: Vec<WorkingSet>,
}

impl Training {
    /// Makes the first pass, on a `template` that has no working sets.
    pub(super) fn begin(template: &Template) -> Result<Self, Failure> {
        let _span = debug_span!("train").entered();
        let jobs = list_jobs(read_rehearsal(template)?);
        let recorded = record_working_sets(template, &jobs)?;
        Ok(Self {
            coarse_sets: Vec::from_iter(recorded.into_iter().map(|sets| sets.any)),
            jobs,
        })
    }

    /// The groups of page frames for the guest to move, in the order of moving.
    pub(super) fn page_groups(&self) -> Vec<Vec<u32>> {
        let mut taken = Vec::new();
        let mut groups = Vec::from(GROUPS.map(|workloads| {
            let sets = workloads
                .iter()
                .map(|&workload| &self.coarse_sets[workload as usize]);
            let written = union(
                sets.flat_map(|set| first_pages(&set.written, MAX_WRITTEN_PAGES))
                    .collect(),
            );
            let pages = difference(&written, &taken);
            taken = union([&taken[..], &written].concat());
            Vec::from_iter(pages.into_iter().flatten().map(page_frame))
        }));
        groups.reverse();
        groups
    }

    /// Makes the second pass, on a template from `open` whose guest has moved its pages. Returns
    /// the exact working set of each workload.
    pub(super) fn finish(
        self,
        open: impl FnOnce(Vec<WorkingSet>) -> Result<Template>,
    ) -> Result<Vec<WorkingSet>, Failure> {
        let _span = debug_span!("train").entered();
        let pages_to_isolate = self.coarse_sets.into_iter().map(|set| WorkingSet {
            touched: set.touched,
            ..WorkingSet::default()
        });
        let recorded = record_working_sets(&open(pages_to_isolate.collect())?, &self.jobs)?;
        let mut sets = Vec::from_iter(recorded.into_iter().map(|sets| sets.likely));
        for language in [Language::Python, Language::JavaScript] {
            let smallest = sets[Workload::smallest(Some(language)) as usize].clone();
            sets[Workload::largest(Some(language)) as usize].add(&smallest);
        }
        for set in &mut sets {
            set.written = first_pages(&set.written, MAX_WRITTEN_PAGES);
            set.touched = first_pages(&set.touched, MAX_TOUCHED_PAGES);
        }
        let python = &sets[Workload::Python as usize];
        let javascript = &sets[Workload::JavaScript as usize];
        sets[Workload::Unknown as usize] = common_pages(python, javascript);
        Ok(sets)
    }
}

/// `rehearsal` is the image's example of a typical first Python program.
fn list_jobs(rehearsal: Option<String>) -> Vec<(Workload, Job)> {
    use Language::{Bash, JavaScript, Python};
    let mut jobs = vec![
        (
            Workload::Python,
            Job::Required(Python, "print(6 * 7)".into()),
        ),
        (
            Workload::JavaScript,
            Job::Required(JavaScript, "console.log(6 * 7)".into()),
        ),
        (
            Workload::Cell,
            Job::Cell(format!("{}\n{CELL}", rehearsal.as_deref().unwrap_or(""))),
        ),
        (Workload::Process, Job::Process),
    ];
    jobs.extend(rehearsal.map(|code| (Workload::PythonImports, Job::Required(Python, code))));
    for language in [Python, JavaScript, Bash] {
        let workload = Workload::largest(Some(language));
        let programs = training_programs::for_language(language).iter();
        jobs.extend(programs.map(|code| (workload, Job::Optional(language, code))));
    }
    jobs
}

fn read_rehearsal(template: &Template) -> Result<Option<String>, Failure> {
    let script = format!("[ ! -e {REHEARSAL_FILE} ] || echo \"$(<{REHEARSAL_FILE})\"");
    let output = run(&template.start()?, Language::Bash, &script)?;
    let code = output.and_then(|output| String::from_utf8(output.stdout).ok());
    Ok(code.filter(|code| !code.trim().is_empty()))
}

/// The pages that the jobs of each workload touch. A job that the image can't do adds none.
fn record_working_sets(
    template: &Template,
    jobs: &[(Workload, Job)],
) -> Result<Vec<RecordedSets>, Failure> {
    let mut sets = vec![RecordedSets::default(); Workload::COUNT];
    for (workload, job) in jobs {
        let sandbox = template
            .sandbox()
            .restore_with(Preparation::Isolate(*workload as u8))?;
        let worker = sandbox.worker();
        let page_map = worker.page_map().map_err(Failure::in_run)?;
        if !job.perform(&sandbox)? {
            debug!(?workload, "left a training job out");
            continue;
        }
        let set = worker.working_set(&page_map).map_err(Failure::in_run)?;
        if !is_within_limits(&set, MAX_COARSE_PAGES) {
            return Err(Failure::Run(format!(
                "the {workload:?} program touched too much memory"
            )));
        }
        debug!(
            ?workload,
            written = count(&set.written),
            touched = count(&set.touched),
            "recorded a working set"
        );
        let RecordedSets { any, likely } = &mut sets[*workload as usize];
        match job {
            Job::Optional(..) => likely.add(&common_pages(any, &set)),
            _ => likely.add(&set),
        }
        any.add(&set);
    }
    Ok(sets)
}

impl Job {
    /// Returns whether the image could do it.
    fn perform(&self, sandbox: &Sandbox) -> Result<bool, Failure> {
        Ok(match self {
            Self::Required(language, code) => run(sandbox, *language, code)?.is_some(),
            Self::Optional(language, code) => matches!(run(sandbox, *language, code), Ok(Some(_))),
            Self::Cell(code) => sandbox
                .create_context(Language::Python)
                .and_then(|context| context.run(Cell::new(code).timeout(RUN_TIMEOUT)))
                .is_ok(),
            Self::Process => sandbox
                .execute(&Command::shell(SHELL_COMMAND).timeout(RUN_TIMEOUT))
                .is_ok(),
        })
    }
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
        Status::TimedOut | Status::CpuTimedOut => "timed out".into(),
        Status::OutOfMemory => "ran out of memory".into(),
    };
    let mut problem = format!("the {language:?} program {ending}");
    let stderr = String::from_utf8_lossy(&output.stderr);
    if let Some(line) = stderr.trim_end().lines().last() {
        problem += &format!(", after: {}", printable(line));
    }
    Err(Failure::Run(problem))
}

fn common_pages(left: &WorkingSet, right: &WorkingSet) -> WorkingSet {
    WorkingSet {
        written: intersection(&left.written, &right.written),
        touched: intersection(&left.touched, &right.touched),
        ..WorkingSet::default()
    }
}

fn first_pages(runs: &[Pages], limit: usize) -> Vec<Pages> {
    let pages = runs.iter().cloned().flatten().take(limit);
    union(pages.map(|page| page..page + 1).collect())
}
