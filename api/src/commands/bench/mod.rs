//! `spacelet bench`.

mod arguments;
mod passes;

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use rustix::fs::{Access, access};
use spacelet_benches::{Density, Forks, Guest, Report, Series, Setup};
use spacelet_vmm::host::Clock;

pub use self::arguments::Benchmark;
use self::arguments::Common;
use self::passes::Pass;
use crate::console::{print, say};
use crate::failure::{Context, Failure, Result};
use crate::host;
use crate::jail;

impl From<spacelet_benches::Error> for Failure {
    fn from(error: spacelet_benches::Error) -> Self {
        match error {
            spacelet_benches::Error::Sandbox(error) => error.into(),
            spacelet_benches::Error::UnknownProgram(_) => Self::usage(error),
            other => Self::internal(other),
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
    let jail = jail::from_env()?;
    let builder = || choice.size.builder_with_jail(&choice.name, jail.clone());
    let mut setup = Setup {
        builder: &builder,
        template: choice.name.clone(),
        cpus: choice.size.machine.cpus,
        memory: choice.size.machine.memory,
        disk: choice.size.disk,
        kernel: common.kernel.as_deref().map(readable_file).transpose()?,
        firecracker: common
            .firecracker
            .as_deref()
            .map(readable_file)
            .transpose()?,
        clock: host::clock(),
        guest: Guest::Linux,
        progress: &|step| say(step),
    };
    let mut report = Report {
        host: spacelet_benches::describe(&setup).map_err(Failure::usage)?,
        series: Vec::new(),
    };
    if common.samples_for_parent.is_none() {
        for file in common.samples.iter().chain(&common.plot) {
            check_writable(file)?;
        }
    }
    let passes = passes::choose(benchmark)?;
    match &setup.kernel {
        Some(kernel) => checked.kernel(kernel).prepare()?,
        None => checked.prepare()?,
    }
    for pass in passes {
        match pass {
            Pass::Here(clock, guest) => {
                setup.clock = clock;
                setup.guest = guest;
                report.series.extend(measure(benchmark, &setup)?);
            }
            Pass::Emulated(emulated) => match passes::run_emulated(&emulated, benchmark)? {
                Ok(mut inner) => {
                    let kernel = inner.host.remove("kernel").unwrap_or_default();
                    report.host.insert("emulated_kernel".into(), kernel);
                    report.series.append(&mut inner.series);
                }
                Err(status) if report.series.is_empty() => return Ok(status),
                Err(status) => return write_report(&report, common).map(|()| status),
            },
        }
    }
    write_report(&report, common).map(|()| 0)
}

fn measure(benchmark: &Benchmark, setup: &Setup) -> Result<Vec<Series>> {
    let one_of_several = benchmark.common().samples_for_parent.is_some();
    let plan = passes::plan(benchmark, setup.clock, setup.guest, one_of_several);
    Ok(match *benchmark {
        Benchmark::Density {
            sandboxes,
            idle,
            freed,
            ..
        } => spacelet_benches::density(
            setup,
            Density {
                sandboxes,
                idle,
                freed,
            },
        ),
        Benchmark::Fork {
            runs,
            change,
            generations,
            other_memory,
            ..
        } => spacelet_benches::fork(
            setup,
            Forks {
                runs,
                change,
                generations,
                other_memory,
            },
        ),
        Benchmark::Io { runs, size, .. } => spacelet_benches::io(setup, runs, size),
        Benchmark::Mount {
            runs, files, size, ..
        } => spacelet_benches::mount(setup, runs, files, size),
        Benchmark::Soak { cycles, .. } => spacelet_benches::soak(setup, cycles),
        _ => match plan {
            Some(plan) => spacelet_benches::restore(setup, &plan),
            None => Ok(Vec::new()),
        },
    }?)
}

fn write_report(report: &Report, common: &Common) -> Result<()> {
    let json = || serde_json::to_string(report).map_err(Failure::internal);
    if let Some(file) = &common.samples_for_parent {
        return write(file, &json()?);
    }
    if common.json {
        print(format_args!("{}\n", report.summary()))?;
    } else {
        print(report)?;
    }
    if let Some(file) = &common.samples {
        let is_csv = file.to_string_lossy().ends_with(".csv");
        write(file, &if is_csv { report.csv() } else { json()? })?;
    }
    if let Some(file) = &common.plot {
        write(file, &report.svg()?)?;
    }
    Ok(())
}

/// The absolute path of a file that the user named.
fn readable_file(file: &Path) -> Result<PathBuf> {
    let check = || {
        if File::open(file)?.metadata()?.is_dir() {
            return Err(std::io::ErrorKind::IsADirectory.into());
        }
        path::absolute(file)
    };
    check().map_err(|error| Failure::unreadable(file, &error))
}

/// Called before the benchmark, so that minutes of samples aren't lost. It changes no file.
fn check_writable(file: &Path) -> Result<()> {
    let check = || {
        if file.exists() {
            return File::options().append(true).open(file).map(drop);
        }
        let folder = path::absolute(file)?.with_file_name(".");
        Ok(access(folder, Access::WRITE_OK)?)
    };
    check().map_err(|error| Failure::usage(format!("cannot write {file:?}: {error}")))
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::write(file, text).context(format_args!("write {file:?}"))
}
