//! The parts that go through a server. Each has the default settings beside nothing made ahead,
//! and Firecracker beside the latter.

use super::{Case, Run};
use crate::contender::Contender;
use crate::error::{Error, Result};
use crate::jobs::{EVERYDAY, EVERYDAY_PREFIX, Job, PANDAS, PYTHON};
use crate::samples::{Exits, Label, Series, System};
use crate::server::Server;

const SUMMARY_CASE: &str = "everyday programs";

impl Run<'_> {
    pub(super) fn served(&self, job: &'static Job) -> Result<()> {
        let contenders = self.servers()?.each_ref().map(|server| server.running(job));
        let case = Case::variant(Some(job), "through `/v1/run`");
        self.interleave(&case, self.runs, &contenders)
    }

    pub(super) fn programs(&self) -> Result<()> {
        let names = &self.plan.programs;
        let is_known = |name: &&String| EVERYDAY.iter().any(|job| job.name == *name);
        if let Some(name) = names.iter().find(|name| !is_known(name)) {
            return Err(Error::UnknownProgram(name.clone()));
        }
        let is_wanted = |job: &&Job| names.is_empty() || names.iter().any(|name| name == job.name);
        let mut jobs = Vec::from_iter(self.selected_jobs(EVERYDAY).filter(is_wanted));
        jobs.sort_by_key(|job| job.language as u8);
        let count = self.bench.count(self.plan.program_runs, 30, 3);
        for jobs in jobs.chunk_by(|left, right| left.language == right.language) {
            for (index, job) in jobs.iter().enumerate() {
                let case = Case::result_of(format!("{EVERYDAY_PREFIX}{}", job.name));
                let contenders = self.with_firecracker(job, |server| server.running(job))?;
                // Each sample has a new guest, so one program warms the host up for its language.
                if index == 0 {
                    self.warm_up(&case, &contenders)?;
                } else {
                    self.bench.progress(&format!("timing {}", case.name));
                }
                self.take_samples(&case, count, &contenders)?;
            }
        }
        for (system, pool) in [
            (System::Spacelet, true),
            (System::Spacelet, false),
            (System::Firecracker, false),
        ] {
            self.summarize(&self.bench.series(|label| {
                label.case.starts_with(EVERYDAY_PREFIX)
                    && label.system == system
                    && label.pool == pool
            }));
        }
        Ok(())
    }

    pub(super) fn first_cell(&self) -> Result<()> {
        let has_pandas = self.bench.setup.template == "data";
        let job = if has_pandas { &PANDAS } else { &PYTHON };
        let case = Case::result_of(format!("{}, a new sandbox's first cell", job.name));
        let contenders = self.with_firecracker(job, |server| server.first_cell(job))?;
        self.interleave(&case, self.runs, &contenders)
    }

    pub(super) fn exec(&self) -> Result<()> {
        let [default_server, _] = self.servers()?;
        for (when, earlier_runs, count) in
            [("first", 0, self.runs), ("again", 1, self.reduced_runs)]
        {
            let case = Case::result_of(format!("`exec` of `python3 -c`, {when}"));
            let contender = default_server.executing(&PYTHON, earlier_runs);
            // The sandbox is running before the clock starts, wherever it came from.
            self.interleave(&case, count, &[contender.with_pool(false)])?;
        }
        Ok(())
    }

    fn servers(&self) -> Result<&[Server; 2]> {
        if let Some(servers) = self.servers.get() {
            return Ok(servers);
        }
        self.snapshots.template()?;
        self.bench.progress("starting the servers");
        let servers = [
            Server::start(self.bench, true)?,
            Server::start(self.bench, false)?,
        ];
        Ok(self.servers.get_or_init(|| servers))
    }

    fn with_firecracker<'a>(
        &'a self,
        job: &'static Job,
        contender: impl Fn(&'a Server) -> Contender<'a>,
    ) -> Result<Vec<Contender<'a>>> {
        let mut contenders = Vec::from_iter(self.servers()?.iter().map(contender));
        contenders.extend(self.snapshots.firecracker_restoring(Some(job))?);
        Ok(contenders)
    }

    /// The nth sample of a summary is made from the nth sample of each program.
    fn summarize(&self, programs: &[Series]) {
        let by_median =
            |left: &&Series, right: &&Series| left.percentile(50).total_cmp(&right.percentile(50));
        let Some(slowest) = programs.iter().max_by(by_median) else {
            return;
        };
        let [mean, worst] = ["geometric mean", "slowest program"].map(|measure| Label {
            case: SUMMARY_CASE.into(),
            measure: measure.into(),
            ..slowest.label.clone()
        });
        for (index, &slowest_time) in slowest.values.iter().enumerate() {
            let times = programs.iter().map(|series| series.values[index]);
            self.bench.record(mean.clone(), geometric_mean(times));
            self.bench.record(worst.clone(), slowest_time);
        }
        if let Some(exits) = slowest.exits {
            let mean_of = |count: fn(Exits) -> usize| {
                let all = programs.iter().filter_map(|series| series.exits);
                geometric_mean(all.map(|exits| count(exits).max(1) as f64)).round() as usize
            };
            let mean_exits = Exits {
                exits: mean_of(|counts| counts.exits),
                faults: mean_of(|counts| counts.faults),
            };
            self.bench.record_exits(&mean, mean_exits);
            self.bench.record_exits(&worst, exits);
        }
    }
}

fn geometric_mean(values: impl Iterator<Item = f64>) -> f64 {
    let logarithms = Vec::from_iter(values.map(f64::ln));
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_geometric_mean_is_the_root_of_the_product() {
        assert!((geometric_mean([2.0, 4.0, 27.0].into_iter()) - 6.0).abs() < 1e-9);
    }
}
