//! Times sandboxes from the request to the first result.

mod plan;
mod snapshots;

use spacelet_vmm::host::Clock;

pub use self::plan::{Part, Plan};
pub(crate) use self::snapshots::Snapshots;
use crate::bench::{Bench, Setup};
use crate::contender::{Contender, Times};
use crate::error::{Error, Result};
use crate::jobs::{JAVASCRIPT, Job, PANDAS, PROBE, PYTHON, UNTRAINED};
use crate::samples::{COLD_BOOT, FIRST_RESULT, Guest, Label, RESTORE, Series, System};
use crate::spacelet;
use crate::staging::temporary_folder;

const LARGE_MEMORY: u64 = 4 << 30;

/// Runs those of the plan's parts that [suit](Part::suits) the setup.
pub fn restore(setup: &Setup, plan: &Plan) -> Result<Vec<Series>, Error> {
    // Otherwise the two systems' snapshots would come from different file systems.
    let staged = setup.clock == Clock::Emulated && setup.firecracker.is_some();
    let bench = Bench::new(setup, staged)?;
    let runs = bench.count(plan.runs, 500, 20);
    let run = Run {
        snapshots: Snapshots::new(&bench),
        bench: &bench,
        plan,
        runs,
        reduced_runs: runs.div_ceil(5),
    };
    plan.parts
        .iter()
        .filter(|part| part.suits(setup.clock, setup.guest))
        .try_for_each(|part| run.part(*part))?;
    Ok(bench.finish())
}

struct Run<'a> {
    bench: &'a Bench<'a>,
    snapshots: Snapshots<'a>,
    plan: &'a Plan,
    runs: u32,
    reduced_runs: u32,
}

/// What to keep of each sample, and under which name.
struct Case {
    name: String,
    pool: bool,
    /// The only clocks to keep, or else all.
    clocks: Option<&'static [&'static str]>,
    phases: bool,
}

impl Case {
    fn detailed(job: Option<&Job>) -> Self {
        Self {
            name: job.map_or(PROBE, |job| job.name).into(),
            pool: false,
            clocks: None,
            phases: true,
        }
    }

    fn result_of(job: &Job) -> Self {
        Self {
            clocks: Some(&[FIRST_RESULT]),
            phases: false,
            ..Self::detailed(Some(job))
        }
    }

    fn variant(job: Option<&Job>, variant: &str) -> Self {
        Self {
            name: format!("{}, {variant}", Self::detailed(job).name),
            pool: false,
            clocks: Some(&[RESTORE, FIRST_RESULT]),
            phases: false,
        }
    }
}

impl Run<'_> {
    fn part(&self, part: Part) -> Result<()> {
        // The parts that vary the conditions, rather than the program, run just this job.
        let job = self.trivial_jobs().next();
        match part {
            Part::Single if job.is_none() => self.single(None),
            Part::Single => self
                .trivial_jobs()
                .try_for_each(|job| self.single(Some(job))),
            Part::Pool => self.trivial_jobs().try_for_each(|job| self.pool(job)),
            Part::Programs => self
                .selected_jobs(&UNTRAINED)
                .try_for_each(|job| self.program(job)),
            Part::Pandas => self.pandas(),
            Part::Process => job.map_or(Ok(()), |job| self.process(job)),
            Part::Burst => self
                .at_once()
                .into_iter()
                .try_for_each(|size| self.burst(job, size)),
            Part::Rate => self
                .at_once()
                .into_iter()
                .try_for_each(|size| self.rate(job, size)),
            Part::Boot => self.boot(),
            Part::Large => self.large(job),
            Part::Cold => {
                let case = Case::variant(job, "cold page cache");
                self.interleave(&case, self.reduced_runs, &self.snapshots.evicted(job)?)
            }
        }
    }

    fn single(&self, job: Option<&'static Job>) -> Result<()> {
        self.interleave(
            &Case::detailed(job),
            self.runs,
            &self.snapshots.restoring(job)?,
        )
    }

    fn pool(&self, job: &'static Job) -> Result<()> {
        let case = Case {
            pool: true,
            ..Case::result_of(job)
        };
        self.interleave(&case, self.reduced_runs, &self.snapshots.pooled(job)?)
    }

    fn program(&self, job: &'static Job) -> Result<()> {
        self.interleave(
            &Case::result_of(job),
            self.reduced_runs,
            &self.snapshots.restoring(Some(job))?,
        )
    }

    fn pandas(&self) -> Result<()> {
        let template = self.snapshots.template()?;
        let warm = spacelet::restoring(template.clone(), Some(&PANDAS));
        self.interleave(&Case::detailed(Some(&PANDAS)), self.reduced_runs, &[warm])?;
        let fresh = spacelet::fresh_python(template.start()?, &PANDAS);
        let case = Case::variant(Some(&PANDAS), "in a fresh python3");
        self.interleave(&case, self.reduced_runs.div_ceil(5), &[fresh])
    }

    fn process(&self, job: &'static Job) -> Result<()> {
        if self.bench.setup.kernel.is_some() {
            (self.bench.setup.progress)("leaving out `spacelet run`, which takes no other kernel");
            return Ok(());
        }
        self.snapshots.template()?;
        let mut command = self.bench.run_command()?;
        command.args(["--lang", &job.name.to_lowercase(), "-c", job.code]);
        let case = Case::variant(Some(job), "a whole `spacelet run`");
        self.interleave(
            &case,
            self.reduced_runs,
            &[spacelet::whole_process(command, job)],
        )
    }

    fn burst(&self, job: Option<&'static Job>, size: u32) -> Result<()> {
        let case = Case::variant(job, &format!("{size} at once"));
        let contenders = self.snapshots.restoring(job)?;
        self.warm_up(&case, &contenders)?;
        for _ in 0..self.runs.div_ceil(size.max(20)) {
            for contender in &contenders {
                for times in contender.burst(size)? {
                    self.record(&case, contender.system, &times);
                }
            }
        }
        Ok(())
    }

    fn rate(&self, job: Option<&'static Job>, at_once: u32) -> Result<()> {
        let case = Case::variant(job, &format!("{at_once} at once"));
        let contenders = self.snapshots.restoring(job)?;
        self.warm_up(&case, &contenders)?;
        let total = self.runs.max(2 * at_once);
        for _ in 0..self.bench.count(None, 3, 1) {
            for contender in &contenders {
                let label = self
                    .bench
                    .label(contender.system, &case.name, "sustained rate");
                self.bench
                    .record_as("per second", label, contender.rate(at_once, total)?);
            }
        }
        Ok(())
    }

    fn boot(&self) -> Result<()> {
        let mut contenders = vec![spacelet::booting(
            self.bench.builder().open_cold()?,
            &PYTHON,
        )];
        if let Some(firecracker) = &self.bench.firecracker {
            contenders.push(firecracker.booting(&PYTHON));
        }
        let case = Case {
            clocks: Some(&[COLD_BOOT]),
            ..Case::detailed(Some(&PYTHON))
        };
        let count = self.bench.count(self.plan.cold_boots, 20, 2);
        self.interleave(&case, count, &contenders)
    }

    /// Only Spacelet, for comparison with its usual size.
    fn large(&self, job: Option<&'static Job>) -> Result<()> {
        (self.bench.setup.progress)("preparing a snapshot of 4 GiB");
        let builder = self.bench.builder().memory(LARGE_MEMORY);
        let template = match job {
            Some(_) => builder.open()?,
            None => builder.open_probe(temporary_folder(&self.bench.scratch)?.path())?,
        };
        self.interleave(
            &Case::variant(job, "4 GiB"),
            self.reduced_runs,
            &[spacelet::restoring(template, job)],
        )
    }

    /// Takes `count` samples of each contender in turn, after an unrecorded one that fills the
    /// host's caches.
    fn interleave(&self, case: &Case, count: u32, contenders: &[Contender]) -> Result<()> {
        if count > 0 {
            self.warm_up(case, contenders)?;
        }
        for contender in (0..count).flat_map(|_| contenders) {
            self.record(case, contender.system, &contender.time_one()?);
        }
        Ok(())
    }

    fn warm_up(&self, case: &Case, contenders: &[Contender]) -> Result<()> {
        let pool = if case.pool { ", from a pool" } else { "" };
        (self.bench.setup.progress)(&format!("timing {}{pool}", case.name));
        contenders
            .iter()
            .try_for_each(|contender| contender.time_one().map(drop))
    }

    fn record(&self, case: &Case, system: System, times: &Times) {
        let is_kept = |name| case.clocks.is_none_or(|kept| kept.contains(&name));
        let clocks = times.clocks.iter().filter(|(name, _)| is_kept(*name));
        let phases = times.phases.iter().filter(|_| case.phases);
        let samples = clocks
            .map(|clock| (clock, false))
            .chain(phases.map(|phase| (phase, true)));
        for (&(name, time), phase) in samples {
            let label = Label {
                pool: case.pool,
                phase,
                ..self.bench.label(system, &case.name, name)
            };
            self.bench.record(label, time.as_nanos() as f64 / 1e6);
        }
    }

    /// The programs that print 2.
    fn trivial_jobs(&self) -> impl Iterator<Item = &'static Job> {
        self.selected_jobs(&[PYTHON, JAVASCRIPT])
    }

    fn selected_jobs(&self, jobs: &'static [Job]) -> impl Iterator<Item = &'static Job> {
        let is_linux = self.bench.setup.guest == Guest::Linux;
        let is_wanted = |job: &Job| {
            self.plan
                .language
                .is_none_or(|language| language == job.language)
        };
        jobs.iter().filter(move |job| is_linux && is_wanted(job))
    }

    fn at_once(&self) -> Vec<u32> {
        match (self.plan.at_once.as_slice(), self.bench.setup.clock) {
            ([], Clock::Native) => vec![4, 32],
            ([], _) => vec![8],
            (sizes, _) => sizes.into(),
        }
    }
}
