//! The settings with which a template is opened.

use std::path::PathBuf;

use spacelet_error::{Error, Result};
use spacelet_image::cache::Progress;
use spacelet_machine::config::DEFAULT_MEMORY;
use spacelet_machine::{CpuBaseline, Hypervisor};
use spacelet_worker::supervisor::Jail;
use tracing::debug_span;

use super::inputs::{TemplateFiles, TemplateInputs};
use super::{MachineSize, RootDisk, Template, Templates, built_in_recipe};
use crate::home::Home;
use crate::sandbox::{Language, check_pool_size};

const DEFAULT_DISK: u64 = 4 << 30;

impl Template {
    /// Opens the template `name` with the defaults of [`builder`](Self::builder).
    pub fn open(name: &str) -> Result<Self> {
        Self::builder(name).open()
    }

    /// Prepares to open the template `name`, with 1 vCPU, 512 MiB of memory and 4 GiB of
    /// writable disk. `base` has Debian 13 with Python, Node, bash, git and curl. `data` adds
    /// numpy, pandas and matplotlib, which are imported already, and scipy and openpyxl. Other
    /// names are those that you have [built](TemplateBuilder::build).
    pub fn builder(name: &str) -> TemplateBuilder {
        TemplateBuilder {
            name: name.into(),
            size: MachineSize {
                cpus: 1,
                memory: DEFAULT_MEMORY,
                disk: DEFAULT_DISK,
            },
            home: None,
            catalog: None,
            kernel: None,
            hypervisor: None,
            cpu_baseline: None,
            jail: Jail::default(),
            huge_pages: true,
            pools: Vec::new(),
            progress: Box::new(|_| {}),
        }
    }
}

/// Settings for a [`Template`]. Each size of machine has a snapshot of its own.
pub struct TemplateBuilder {
    pub(crate) name: String,
    pub(crate) size: MachineSize,
    home: Option<PathBuf>,
    catalog: Option<Templates>,
    kernel: Option<PathBuf>,
    hypervisor: Option<Hypervisor>,
    cpu_baseline: Option<CpuBaseline>,
    jail: Jail,
    huge_pages: bool,
    pools: Vec<(Language, usize)>,
    pub(crate) progress: Box<dyn Fn(Progress) + Send + Sync>,
}

impl TemplateBuilder {
    /// Sets the number of vCPUs, from 1 to 8.
    #[must_use]
    pub fn cpus(mut self, count: u8) -> Self {
        self.size.cpus = count;
        self
    }

    /// Sets the memory in bytes: whole MiB, from 128 MiB to 64 GiB.
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.size.memory = bytes;
        self
    }

    /// Sets the size of each sandbox's writable disk in bytes: whole MiB, from 16 MiB to 1 TiB.
    #[must_use]
    pub fn disk(mut self, bytes: u64) -> Self {
        self.size.disk = bytes;
        self
    }

    /// Keeps state in `folder`, rather than in `$SPACELET_HOME` or the XDG folders.
    #[must_use]
    pub fn home(mut self, folder: impl Into<PathBuf>) -> Self {
        self.home = Some(folder.into());
        self
    }

    /// Finds and stores the template among `templates`, whose state folder replaces [`home`](Self::home).
    #[must_use]
    pub fn catalog(mut self, templates: Templates) -> Self {
        self.catalog = Some(templates);
        self
    }

    /// Boots the ELF kernel in `file`, rather than Spacelet's own.
    #[must_use]
    pub fn kernel(mut self, file: impl Into<PathBuf>) -> Self {
        self.kernel = Some(file.into());
        self
    }

    /// Has [`open`](Self::open) use a KVM that is open already, which saves creating a VM.
    #[must_use]
    pub fn hypervisor(mut self, hypervisor: Hypervisor) -> Self {
        self.hypervisor = Some(hypervisor);
        self
    }

    /// Has [`open`](Self::open) hide the CPU's features beyond `baseline`, so that its sandboxes
    /// can be resumed on other CPUs.
    #[must_use]
    pub fn cpu_baseline(mut self, baseline: Option<CpuBaseline>) -> Self {
        self.cpu_baseline = baseline;
        self
    }

    /// Sets the requirements and the resource limits of each sandbox's jail.
    #[must_use]
    pub fn jail(mut self, jail: Jail) -> Self {
        self.jail = jail;
        self
    }

    /// Sets whether opening copies the snapshot's busiest memory, up to 256 MiB, into huge pages
    /// that all its sandboxes share. It is on by default. Turn it off if only a few will start.
    #[must_use]
    pub fn huge_pages(mut self, enabled: bool) -> Self {
        self.huge_pages = enabled;
        self
    }

    /// Keeps `count` sandboxes restored ahead, up to 1024, for first programs in `language`. Each
    /// is handed out once, to a start that names that [language](crate::SandboxBuilder::language)
    /// or none, and is replaced in the background. A start that finds none restores as usual.
    #[must_use]
    pub fn pool(mut self, language: Language, count: usize) -> Self {
        self.pools.retain(|(other, _)| *other != language);
        if count > 0 {
            self.pools.push((language, count));
        }
        self
    }

    /// Calls `report` with the steps of any slow build.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = Box::new(report);
        self
    }

    /// Builds the kernel and the disks if they are missing, which takes minutes but no KVM.
    /// [`open`](Self::open) does so too.
    pub fn prepare(&self) -> Result<()> {
        self.inputs().map(drop)
    }

    /// Builds the disk of a built-in template again, with the packages of today. A release's shipped
    /// disk is copied again instead. Sandboxes and templates that have the old disk keep it.
    pub fn refresh(&self) -> Result<()> {
        let problem = "is not built in; build it again from its recipe";
        let recipe = built_in_recipe(&self.name)
            .ok_or_else(|| Error::invalid(format!("the template {:?}", self.name), problem))?;
        self.templates()?
            .home
            .cache()
            .rebuild(recipe, &self.progress)?;
        Ok(())
    }

    /// As [`prepare`](Self::prepare), and says where the kernel and the disks are.
    pub fn files(&self) -> Result<TemplateFiles> {
        self.inputs()?.files(&self.progress)
    }

    /// Opens the template, first building whatever is missing, damaged or made for another CPU.
    pub fn open(&self) -> Result<Template> {
        let _span = debug_span!("open_template", name = self.name).entered();
        self.check()?;
        let hypervisor = self.hypervisor.clone().map_or_else(Hypervisor::open, Ok)?;
        let hypervisor = hypervisor.with_baseline(self.cpu_baseline)?;
        let template =
            self.inputs()?
                .warm_template(&hypervisor, self.huge_pages, &self.progress)?;
        for &(language, count) in &self.pools {
            template.resize_pool(Some(language), count)?;
        }
        Ok(template)
    }

    /// Checks the name and the sizes, and builds nothing.
    pub fn check(&self) -> Result<()> {
        self.templates()?.check_exists(&self.name)?;
        self.check_sizes()
    }

    /// As [`check`](Self::check), for a template that need not exist.
    pub fn check_sizes(&self) -> Result<()> {
        self.jail.check()?;
        for &(_, count) in &self.pools {
            check_pool_size(count)?;
        }
        self.size.check()
    }

    pub(crate) fn templates(&self) -> Result<Templates> {
        match &self.catalog {
            Some(templates) => Ok(templates.clone()),
            None => Home::at_or_default(self.home.as_deref()).map(Templates::new),
        }
    }

    pub(crate) fn inputs(&self) -> Result<TemplateInputs> {
        self.check()?;
        let root = self.templates()?.contents(&self.name, &self.progress)?.root;
        self.inputs_with(root, self.size)
    }

    pub(crate) fn inputs_with(&self, root: RootDisk, size: MachineSize) -> Result<TemplateInputs> {
        TemplateInputs::prepare(
            &self.templates()?.home,
            root,
            size,
            self.kernel.as_deref(),
            self.jail.clone(),
            &self.progress,
        )
    }
}

impl std::fmt::Debug for TemplateBuilder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("TemplateBuilder")
            .field("name", &self.name)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
