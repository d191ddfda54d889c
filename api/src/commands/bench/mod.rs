//! `spacelet bench`.

mod arguments;
mod passes;

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use rustix::fs::{Access, access};
use spacelet_benches::{Clock, Forks, Guest, Report, Series, Setup};
use spacelet_vmm::{Template, internal};

pub use self::arguments::Benchmark;
use self::arguments::Common;
use self::passes::Pass;
use crate::failure::{Failure, Result, print, say};
use crate::{host, progress};

impl From<spacelet_benches::Error> for Failure {
    fn from(error: spacelet_benches::Error) -> Self {
        match error {
            spacelet_benches::Error::Sandbox(error) => error.into(),
            other => Self::ours(other),
        }
    }
}

pub fn main(benchmark: &Benchmark) -> Result<u8> {
    let common = benchmark.common();
    if host::clock() == Clock::Counted {
        passes::keep_scratch_in_memory()?;
    }
    let choice = &common.template;
    let checked = choice.builder()?;
    let jail = crate::jail::from_env()?;
    let builder = || {
        Template::builder(&choice.name)
            .cpus(choice.size.machine.cpus)
            .memory(choice.size.machine.memory)
            .disk(choice.size.disk)
            .jail(jail.clone())
            .on_progress(progress::reporter())
    };
    let mut setup = Setup {
        builder: &builder,
        run_options: vec![
            format!("--template={}", choice.name),
            format!("--cpus={}", choice.size.machine.cpus),
            format!("--memory={}B", choice.size.machine.memory),
            format!("--disk={}B", choice.size.disk),
        ],
        cpus: choice.size.machine.cpus,
        memory: choice.size.machine.memory,
        kernel: common.kernel.as_deref().map(find).transpose()?,
        firecracker: common.firecracker.as_deref().map(find).transpose()?,
        clock: host::clock(),
        guest: Guest::Linux,
        progress: &|step| say(step),
    };
    let mut report = Report {
        host: spacelet_benches::describe(&setup).map_err(Failure::usage)?,
        series: Vec::new(),
    };
    if common.hand_back.is_none() {
        (common.samples.iter().chain(&common.plot)).try_for_each(|file| check_writable(file))?;
    }
    let passes = passes::choose(benchmark)?;
    match &setup.kernel {
        Some(kernel) => internal::use_kernel(checked, kernel).prepare()?,
        None => checked.prepare()?,
    }
    for pass in passes {
        match pass {
            Pass::Here(clock, guest) => {
                (setup.clock, setup.guest) = (clock, guest);
                report.series.extend(measure(benchmark, &setup)?);
            }
            Pass::Emulated(emulation) => match passes::emulate(emulation, benchmark)? {
                Ok(mut inner) => {
                    let kernel = inner.host.remove("kernel").unwrap_or_default();
                    report.host.insert("emulated_kernel".into(), kernel);
                    report.series.append(&mut inner.series);
                }
                Err(status) if report.series.is_empty() => return Ok(status),
                Err(status) => return deliver(&report, common).map(|()| status),
            },
        }
    }
    deliver(&report, common).map(|()| 0)
}

fn measure(benchmark: &Benchmark, setup: &Setup) -> Result<Vec<Series>> {
    let one_of_several = benchmark.common().hand_back.is_some();
    let plan = passes::plan(benchmark, setup.clock, setup.guest, one_of_several);
    Ok(match *benchmark {
        Benchmark::Density {
            sandboxes, idle, ..
        } => spacelet_benches::density(setup, sandboxes, idle),
        Benchmark::Fork {
            runs,
            change,
            generations,
            other_memory,
            ..
        } => {
            let forks = Forks {
                runs,
                change,
                generations,
                other_memory,
            };
            spacelet_benches::fork(setup, forks)
        }
        Benchmark::Io { runs, size, .. } => spacelet_benches::io(setup, runs, size),
        Benchmark::Soak { cycles, .. } => spacelet_benches::soak(setup, cycles),
        _ => plan.map_or(Ok(Vec::new()), |plan| {
            spacelet_benches::restore(setup, &plan)
        }),
    }?)
}

fn deliver(report: &Report, common: &Common) -> Result<()> {
    let raw = || serde_json::to_string(report).map_err(Failure::ours);
    if let Some(file) = &common.hand_back {
        return write(file, &raw()?);
    }
    match common.json {
        true => print(format_args!("{}\n", report.summary()))?,
        false => print(report)?,
    }
    if let Some(file) = &common.samples {
        let is_csv = file.to_string_lossy().ends_with(".csv");
        write(file, &if is_csv { report.csv() } else { raw()? })?;
    }
    (common.plot.iter()).try_for_each(|file| write(file, &report.svg()?))
}

/// The whole path of a file that the user named.
fn find(file: &Path) -> Result<PathBuf> {
    let is_file = |opened: File| match opened.metadata()?.is_dir() {
        true => Err(std::io::ErrorKind::IsADirectory.into()),
        false => path::absolute(file),
    };
    (File::open(file).and_then(is_file)).map_err(|error| Failure::unreadable(file, &error))
}

/// Ahead of the benchmark, so that minutes of samples aren't lost. It changes nothing.
fn check_writable(file: &Path) -> Result<()> {
    let check = || match file.exists() {
        true => File::options().append(true).open(file).map(drop),
        false => {
            let folder = path::absolute(file)?.with_file_name(".");
            Ok(access(folder, Access::WRITE_OK)?)
        }
    };
    check().map_err(|error| Failure::usage(format!("cannot write {file:?}: {error}")))
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::write(file, text).map_err(|error| Failure::ours(format!("cannot write {file:?}: {error}")))
}
