//! What every benchmark starts from: the settings, both systems' files, and the samples so far.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spacelet_vmm::host::Clock;
use spacelet_vmm::{Home, TemplateBuilder};

use crate::error::{During, Result};
use crate::firecracker::Firecracker;
use crate::samples::{Guest, Label, MILLISECONDS, Series, System};
use crate::staging::StagingFolder;

/// The machine to measure, and where.
pub struct Setup<'a> {
    /// Makes the template's settings.
    pub builder: &'a dyn Fn() -> TemplateBuilder,
    /// The options that give `spacelet run` the same template.
    pub run_options: Vec<String>,
    /// As in the template.
    pub cpus: u8,
    /// As in the template, in bytes.
    pub memory: u64,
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
            series: RefCell::default(),
        };
        let mut binary = setup.firecracker.clone();
        if staged || setup.clock == Clock::Counted {
            (setup.progress)("copying the kernel and the root disk");
            let files = bench.builder().files()?;
            let staging = StagingFolder::new(&bench.scratch)?;
            staging.copy_cache_entry(&files.root_disk)?;
            match &mut bench.kernel {
                Some(kernel) => *kernel = staging.copy_file(kernel)?,
                None => staging.copy_cache_entry(&files.kernel)?,
            }
            binary = binary
                .map(|binary| staging.copy_file(&binary))
                .transpose()?;
            bench.staging = Some(staging);
        }
        if let Some(binary) = binary {
            bench.firecracker = Some(Firecracker::new(
                binary,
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

    /// `spacelet run`, on the same template.
    pub(crate) fn run_command(&self) -> Result<Command> {
        let binary = std::env::current_exe().during("find our own binary")?;
        let mut command = match &self.staging {
            Some(staging) => staging.own_command(&binary)?,
            None => Command::new(binary),
        };
        command.arg("run").args(&self.setup.run_options);
        Ok(command)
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
            }),
        }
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
