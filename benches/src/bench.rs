//! What every benchmark starts from: the settings, both systems' files, and the samples so far.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spacelet_vmm::host::Clock;
use spacelet_vmm::{Home, Template, TemplateBuilder};

use crate::error::{During, Result};
use crate::exits::{ExitTrace, ExitTracer};
use crate::firecracker::Firecracker;
use crate::samples::{Exits, Guest, Label, MILLISECONDS, Series, System};
use crate::staging::{Executable, StagingFolder};
use crate::watchdog::Watchdog;

/// The machine to measure, and where.
pub struct Setup<'a> {
    /// Makes the template's settings.
    pub builder: &'a dyn Fn() -> TemplateBuilder,
    /// The template's name.
    pub template: String,
    /// As in the template.
    pub cpus: u8,
    /// As in the template, in bytes.
    pub memory: u64,
    /// As in the template, in bytes.
    pub disk: u64,
    /// An ELF kernel to boot, rather than Spacelet's own.
    pub kernel: Option<PathBuf>,
    /// A Firecracker binary, whose samples are interleaved with Spacelet's.
    pub firecracker: Option<PathBuf>,
    /// The kind of time that this process has.
    pub clock: Clock,
    /// What this host's KVM can run.
    pub guest: Guest,
    /// Called as each step begins.
    pub progress: &'a dyn Fn(&str),
}

pub(crate) struct Bench<'a> {
    pub(crate) setup: &'a Setup<'a>,
    pub(crate) firecracker: Option<Firecracker>,
    /// The folder for the benchmark's temporary files.
    pub(crate) scratch: PathBuf,
    kernel: Option<PathBuf>,
    staging: Option<StagingFolder>,
    own_executable: OnceCell<Executable>,
    watchdog: Watchdog,
    tracer: Option<ExitTracer>,
    series: RefCell<Vec<Series>>,
}

impl<'a> Bench<'a> {
    /// With `staged`, or in counted time, all files are first copied to the scratch folder.
    pub(crate) fn new(setup: &'a Setup<'a>, staged: bool) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        )
        .during("raise the limit on open files")?;
        let mut bench = Self {
            setup,
            firecracker: None,
            scratch: Home::from_env()?.layer_folder(),
            kernel: setup.kernel.clone(),
            staging: None,
            own_executable: OnceCell::new(),
            watchdog: Watchdog::default(),
            tracer: None,
            series: RefCell::default(),
        };
        if setup.clock == Clock::Counted {
            bench.watchdog = Watchdog::start();
            match ExitTracer::new() {
                Ok(tracer) => bench.tracer = Some(tracer),
                Err(error) => bench.progress(&format!("leaving out the counts of exits: {error}")),
            }
        }
        if staged || setup.clock == Clock::Counted {
            (setup.progress)("copying the kernel and the root disk");
            let files = bench.builder().files()?;
            let staging = StagingFolder::new(&bench.scratch)?;
            staging.copy_cache_entry(&files.root_disk)?;
            match &mut bench.kernel {
                Some(kernel) => *kernel = staging.copy_file(kernel)?,
                None => staging.copy_cache_entry(&files.kernel)?,
            }
            bench.staging = Some(staging);
        }
        if let Some(binary) = &setup.firecracker {
            bench.firecracker = Some(Firecracker::new(
                bench.executable(binary)?,
                bench.builder().files()?,
                setup.cpus,
                setup.memory,
                &bench.scratch,
            )?);
        }
        Ok(bench)
    }

    pub(crate) fn builder(&self) -> TemplateBuilder {
        let mut builder = (self.setup.builder)();
        if let Some(staging) = &self.staging {
            builder = builder.home(staging.path()).on_progress(|_| {});
        }
        match &self.kernel {
            Some(kernel) => builder.kernel(kernel),
            None => builder,
        }
    }

    /// The state folder, if the files are staged.
    pub(crate) fn staging_folder(&self) -> Option<&Path> {
        self.staging.as_ref().map(StagingFolder::path)
    }

    /// This very program, with the same state folder.
    pub(crate) fn own_command(&self) -> Result<Command> {
        let executable = match self.own_executable.get() {
            Some(executable) => executable,
            None => {
                let binary = std::env::current_exe().during("find our own binary")?;
                let executable = self.executable(&binary)?;
                self.own_executable.get_or_init(|| executable)
            }
        };
        let mut command = executable.command();
        if let Some(folder) = self.staging_folder() {
            command.current_dir(folder).env("SPACELET_HOME", folder);
        }
        Ok(command)
    }

    /// `spacelet run`, on the same template.
    pub(crate) fn run_command(&self) -> Result<Command> {
        let mut command = self.own_command()?;
        command.arg("run").args([
            format!("--template={}", self.setup.template),
            format!("--cpus={}", self.setup.cpus),
            format!("--memory={}B", self.setup.memory),
            format!("--disk={}B", self.setup.disk),
        ]);
        Ok(command)
    }

    fn executable(&self, binary: &Path) -> Result<Executable> {
        match &self.staging {
            Some(staging) => staging.copy_executable(binary),
            None => Ok(Executable::new(binary.into())),
        }
    }

    /// Says that a step begins.
    pub(crate) fn progress(&self, step: &str) {
        self.watchdog.note_progress();
        (self.setup.progress)(step);
    }

    /// Does `work`, which starts its own guests, and does it again if one of them stalls.
    pub(crate) fn retry<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        self.watchdog.retry(work)
    }

    /// Opens the template, whose snapshot is taken if need be.
    pub(crate) fn open_template(&self) -> Result<Template> {
        self.retry(|| Ok(self.builder().open()?))
    }

    /// Does `work` once more, to count its exits. Does nothing unless time is counted.
    pub(crate) fn trace<T>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<(T, ExitTrace)>> {
        let tracer = self.tracer.as_ref();
        tracer.map(|tracer| tracer.trace(work)).transpose()
    }

    /// Records the time of `work`, or with `is_traced` its exits instead.
    pub(crate) fn time_or_trace(
        &self,
        label: Label,
        is_traced: bool,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let timed = || {
            let start = Instant::now();
            work().map(|()| (start, start.elapsed()))
        };
        if !is_traced {
            self.record_time(label, timed()?.1);
        } else if let Some(((start, length), trace)) = self.trace(timed)? {
            self.record_exits(&label, trace.count(start, length));
        }
        Ok(())
    }

    /// Whether [`trace`](Self::trace) does anything.
    pub(crate) fn counts_exits(&self) -> bool {
        self.tracer.is_some()
    }

    /// The count that was requested for, or else one that suits the clock. Counted samples hardly
    /// vary, and on the emulated host each takes long.
    pub(crate) fn count(&self, requested: Option<u32>, native: u32, otherwise: u32) -> u32 {
        requested.unwrap_or(match self.setup.clock {
            Clock::Native => native,
            _ => otherwise,
        })
    }

    /// The label of a time that was measured without a pool.
    pub(crate) fn label(&self, system: System, case: &str, measure: &str) -> Label {
        Label {
            system,
            clock: self.setup.clock,
            guest: self.setup.guest,
            pool: false,
            case: case.into(),
            measure: measure.into(),
            phase: false,
            unit: MILLISECONDS.into(),
        }
    }

    /// Adds `value` to the series with this label, which is created if need be.
    pub(crate) fn record(&self, label: Label, value: f64) {
        let mut all = self.series.borrow_mut();
        match all.iter_mut().find(|series| series.label == label) {
            Some(series) => series.values.push(value),
            None => all.push(Series {
                label,
                values: vec![value],
                exits: None,
            }),
        }
    }

    pub(crate) fn record_time(&self, label: Label, time: Duration) {
        self.record(label, time.as_nanos() as f64 / 1e6);
    }

    /// Adds `exits` to the series with this label, if there is one.
    pub(crate) fn record_exits(&self, label: &Label, exits: Exits) {
        let mut all = self.series.borrow_mut();
        if let Some(series) = all.iter_mut().find(|series| series.label == *label) {
            series.exits = Some(exits);
        }
    }

    /// The series so far whose labels are wanted.
    pub(crate) fn series(&self, is_wanted: impl Fn(&Label) -> bool) -> Vec<Series> {
        let all = self.series.borrow();
        let wanted = all.iter().filter(|series| is_wanted(&series.label));
        wanted.cloned().collect()
    }

    /// Records a quantity other than a time.
    pub(crate) fn record_as(&self, unit: &str, label: Label, value: f64) {
        self.record(
            Label {
                unit: unit.into(),
                ..label
            },
            value,
        );
    }

    pub(crate) fn finish(&self) -> Vec<Series> {
        self.series.take()
    }
}
