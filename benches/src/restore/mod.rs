//! Times sandboxes from the request to the first result.

mod case;
mod plan;
mod served;
mod snapshots;

use std::cell::OnceCell;

use spacelet_vmm::host::Clock;

use self::case::Case;
pub use self::plan::{Part, Plan};
pub(crate) use self::snapshots::Snapshots;
use crate::bench::{Bench, Setup};
use crate::contender::Contender;
use crate::error::{Error, Result};
use crate::jobs::{BASH, JAVASCRIPT, Job, PANDAS, PYTHON};
use crate::samples::{COLD_BOOT, Guest, Series};
use crate::server::{Server, language_name};
use crate::spacelet;
use crate::staging::temporary_folder;

const LARGE_MEMORY: u64 = 4 << 30;

/// Runs those of the plan's parts that [suit](Part::suits) the setup.
pub fn restore(setup: &Setup, plan: &Plan) -> Result<Vec<Series>, Error> {
    // Otherwise the two systems' snapshots would come from different file systems.
    let staged = setup.clock == Clock::Emulated && setup.firecracker.is_some();
    let bench = Bench::new(setup, staged)?;
    let runs = bench.count(plan.runs, 500, 30);
    let run = Run {
        snapshots: Snapshots::new(&bench),
        bench: &bench,
        plan,
        runs,
        reduced_runs: runs.div_ceil(bench.count(None, 5, 10)),
        servers: OnceCell::new(),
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
    /// One with the default settings, and one that makes nothing ahead.
    servers: OnceCell<[Server; 2]>,
}

impl Run<'_> {
    fn part(&self, part: Part) -> Result<()> {
        if part.starts_command() && self.bench.setup.kernel.is_some() {
            let step = format!("leaving out the part {part:?}, which takes no other kernel");
            self.bench.progress(&step);
            return Ok(());
        }
        // The parts that vary the conditions, rather than the program, run just this job.
        let job = self.trivial_jobs().next();
        match part {
            Part::Single if self.bench.setup.guest == Guest::Probe => {
                self.single(None)?;
                self.probe_with_working_set()
            }
            Part::Single => self
                .trivial_jobs()
                .try_for_each(|job| self.single(Some(job))),
            Part::Pool => self.trivial_jobs().try_for_each(|job| self.pool(job)),
            Part::Rewind => job.map_or(Ok(()), |job| self.rewind(job)),
            Part::Server => self.trivial_jobs().try_for_each(|job| self.served(job)),
            Part::Programs => self.programs(),
            Part::Cell => self.first_cell(),
            Part::Exec => self.exec(),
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

    fn probe_with_working_set(&self) -> Result<()> {
        let folder = temporary_folder(&self.bench.scratch)?;
        let template = self
            .bench
            .builder()
            .open_probe_with_working_set(folder.path())?;
        let case = Case {
            phases: true,
            ..Case::variant(None, "with a working set")
        };
        self.interleave(
            &case,
            self.runs,
            &[spacelet::probe_with_working_set(template)],
        )
    }

    fn pool(&self, job: &'static Job) -> Result<()> {
        let case = Case::result_of(job.name);
        self.interleave(&case, self.reduced_runs, &self.snapshots.pooled(job)?)
    }

    fn rewind(&self, job: &'static Job) -> Result<()> {
        let case = Case::result_of(format!("{}, after a rewind", job.name));
        let contenders = [spacelet::rewinding(self.snapshots.template()?, job)];
        self.interleave(&case, self.runs, &contenders)?;
        self.record_rate(&case.name, &contenders[0], 1, self.runs)
    }

    fn pandas(&self) -> Result<()> {
        let template = self.snapshots.template()?;
        let warm = self.snapshots.restoring(Some(&PANDAS))?;
        self.interleave(&Case::detailed(Some(&PANDAS)), self.reduced_runs, &warm)?;
        let fresh = spacelet::fresh_python(template.start()?, &PANDAS);
        let case = Case::variant(Some(&PANDAS), "in a fresh python3");
        self.interleave(&case, self.reduced_runs.div_ceil(5), &[fresh])
    }

    fn process(&self, job: &'static Job) -> Result<()> {
        self.snapshots.template()?;
        let mut command = self.bench.run_command()?;
        command.args(["--lang", &language_name(job.language), "-c", job.code]);
        let case = Case::variant(Some(job), "a whole `spacelet run`");
        self.interleave(
            &case,
            self.bench.count(self.plan.runs, 100, 30),
            &[spacelet::whole_process(command, job)],
        )
    }

    fn burst(&self, job: Option<&'static Job>, size: u32) -> Result<()> {
        let case = Case::variant(job, &format!("{size} at once"));
        let contenders = self.snapshots.restoring(job)?;
        self.warm_up(&case, &contenders)?;
        for _ in 0..self.runs.div_ceil(size.max(20)) {
            for contender in &contenders {
                for times in self.bench.retry(|| contender.burst(size))? {
                    case.record(self.bench, contender, &times);
                }
            }
        }
        for contender in &contenders {
            case.count_exits(self.bench, contender, || contender.burst(size))?;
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
                self.record_rate(&case.name, contender, at_once, total)?;
            }
        }
        Ok(())
    }

    fn record_rate(
        &self,
        case: &str,
        contender: &Contender,
        at_once: u32,
        total: u32,
    ) -> Result<()> {
        let measure = || contender.rate(at_once, total);
        let rate = self.bench.retry(measure)?;
        let label = self.bench.label(contender.system, case, "sustained rate");
        self.bench.record_as("per second", label, rate);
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
        self.bench.progress("preparing a snapshot of 4 GiB");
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
        if count == 0 {
            return Ok(());
        }
        self.warm_up(case, contenders)?;
        self.take_samples(case, count, contenders)
    }

    fn warm_up(&self, case: &Case, contenders: &[Contender]) -> Result<()> {
        self.bench.progress(&format!("timing {}", case.name));
        for contender in contenders {
            self.bench.retry(|| contender.time_one())?;
        }
        Ok(())
    }

    fn take_samples(&self, case: &Case, count: u32, contenders: &[Contender]) -> Result<()> {
        for contender in (0..count).flat_map(|_| contenders) {
            let times = self.bench.retry(|| contender.time_one())?;
            case.record(self.bench, contender, &times);
        }
        for contender in contenders {
            let sample = || contender.time_one().map(|times| vec![times]);
            case.count_exits(self.bench, contender, sample)?;
        }
        Ok(())
    }

    /// The programs that print 2.
    fn trivial_jobs(&self) -> impl Iterator<Item = &'static Job> {
        self.selected_jobs(&[PYTHON, JAVASCRIPT, BASH])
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
