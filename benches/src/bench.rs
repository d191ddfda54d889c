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
use crate::stage::Stage;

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
    /// The peer, which takes turns with Spacelet.
    pub firecracker: Option<PathBuf>,
    /// The kind of time that this process has.
    pub clock: Clock,
    /// What this host's KVM can run.
    pub guest: Guest,
    /// Is told of each step as it begins.
    pub progress: &'a dyn Fn(&str),
}

pub(crate) struct Bench<'a> {
    pub(crate) setup: &'a Setup<'a>,
    pub(crate) peer: Option<Firecracker>,
    /// Where files of the benchmark's own go.
    pub(crate) scratch: PathBuf,
    kernel: Option<PathBuf>,
    stage: Option<Stage>,
    series: RefCell<Vec<Series>>,
}

impl<'a> Bench<'a> {
    /// With `staged`, or in counted time, all files are first copied to the scratch folder.
    pub(crate) fn new(setup: &'a Setup<'a>, staged: bool) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = maximum;
        setrlimit(Resource::Nofile, Rlimit { current, maximum })
            .during("raise the limit on open files")?;
        let mut bench = Self {
            setup,
            peer: None,
            scratch: Home::from_env()?.layer_folder(),
            kernel: setup.kernel.clone(),
            stage: None,
            series: RefCell::default(),
        };
        let mut binary = setup.firecracker.clone();
        if staged || setup.clock == Clock::Counted {
            (setup.progress)("copying the kernel and the root disk");
            let files = bench.builder().files()?;
            let stage = Stage::new(&bench.scratch)?;
            stage.adopt_entry(&files.root_disk)?;
            match &mut bench.kernel {
                Some(kernel) => *kernel = stage.adopt(kernel)?,
                None => stage.adopt_entry(&files.kernel)?,
            }
            binary = binary.map(|binary| stage.adopt(&binary)).transpose()?;
            bench.stage = Some(stage);
        }
        if let Some(binary) = binary {
            let files = bench.builder().files()?;
            let (shape, folder) = ((setup.cpus, setup.memory), bench.scratch.clone());
            bench.peer = Some(Firecracker::new(binary, files, shape, folder)?);
        }
        Ok(bench)
    }

    pub(crate) fn builder(&self) -> TemplateBuilder {
        let mut builder = (self.setup.builder)();
        if let Some(stage) = &self.stage {
            builder = builder.home(stage.path()).on_progress(|_| {});
        }
        match &self.kernel {
            Some(kernel) => builder.kernel(kernel),
            None => builder,
        }
    }

    /// The state folder, if the files are staged.
    pub(crate) fn own_folder(&self) -> Option<&Path> {
        self.stage.as_ref().map(Stage::path)
    }

    /// `spacelet run`, on the same template.
    pub(crate) fn run_command(&self) -> Result<Command> {
        let binary = std::env::current_exe().during("find our own binary")?;
        let mut command = match &self.stage {
            Some(stage) => stage.own_command(&binary)?,
            None => Command::new(binary),
        };
        command.arg("run").args(&self.setup.run_options);
        Ok(command)
    }

    /// The count that was asked for, or else one that suits the clock. Counted samples hardly
    /// vary, and on the emulated host each takes long.
    pub(crate) fn count(&self, asked: Option<u32>, native: u32, otherwise: u32) -> u32 {
        asked.unwrap_or(match self.setup.clock {
            Clock::Native => native,
            _ => otherwise,
        })
    }

    /// Labels a time, with no pool.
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

    pub(crate) fn record(&self, label: Label, value: f64) {
        Series::record(&mut self.series.borrow_mut(), label, value);
    }

    /// Records a quantity that is no time.
    pub(crate) fn record_as(&self, unit: &str, label: Label, value: f64) {
        let unit = unit.into();
        self.record(Label { unit, ..label }, value);
    }

    pub(crate) fn finish(&self) -> Vec<Series> {
        self.series.take()
    }
}
