//! The settings with which a template is opened.

use std::path::PathBuf;

use spacelet_error::{Error, Result};
use spacelet_image::cache::Progress;
use spacelet_machine::Hypervisor;
use spacelet_machine::config::DEFAULT_MEMORY;
use spacelet_worker::supervisor::Jail;

use super::parts::{Parts, TemplateFiles};
use super::{Root, Shape, Template, Templates, TrainingFailure};
use crate::sandbox::{Language, Pool};

const MAX_POOL: usize = 1024;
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
            shape: Shape {
                cpus: 1,
                memory: DEFAULT_MEMORY,
                disk: DEFAULT_DISK,
            },
            home: None,
            kernel: None,
            jail: Jail::default(),
            huge_pages: true,
            pools: Vec::new(),
            progress: Box::new(|_| {}),
            training_failure: Box::new(|_| {}),
        }
    }
}

/// Settings for a [`Template`]. Each size of machine has a snapshot of its own.
pub struct TemplateBuilder {
    pub(crate) name: String,
    pub(crate) shape: Shape,
    home: Option<PathBuf>,
    kernel: Option<PathBuf>,
    jail: Jail,
    huge_pages: bool,
    pools: Vec<(Language, usize)>,
    pub(crate) progress: Box<dyn Fn(Progress) + Send + Sync>,
    pub(crate) training_failure: Box<dyn Fn(&TrainingFailure) + Send + Sync>,
}

impl TemplateBuilder {
    /// Sets the number of vCPUs, from 1 to 8.
    #[must_use]
    pub fn cpus(mut self, count: u8) -> Self {
        self.shape.cpus = count;
        self
    }

    /// Sets the memory in bytes: whole MiB, from 128 MiB to 64 GiB.
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.shape.memory = bytes;
        self
    }

    /// Sets the size of each sandbox's writable disk in bytes: whole MiB, from 16 MiB to 1 TiB.
    #[must_use]
    pub fn disk(mut self, bytes: u64) -> Self {
        self.shape.disk = bytes;
        self
    }

    /// Keeps state in `folder`, rather than in `$SPACELET_HOME` or the XDG folders.
    #[must_use]
    pub fn home(mut self, folder: impl Into<PathBuf>) -> Self {
        self.home = Some(folder.into());
        self
    }

    /// Boots the ELF kernel in `file`, rather than Spacelet's own.
    #[must_use]
    pub fn kernel(mut self, file: impl Into<PathBuf>) -> Self {
        self.kernel = Some(file.into());
        self
    }

    /// Sets what the host demands of each sandbox's jail, and the limits that it keeps there.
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
    /// is handed out once, to a start that names that [language](crate::SandboxBuilder::language) or
    /// none, and is replaced in the background. A start that finds none restores as usual.
    #[must_use]
    pub fn pool(mut self, language: Language, count: usize) -> Self {
        self.pools.retain(|(other, _)| *other != language);
        self.pools.extend((count > 0).then_some((language, count)));
        self
    }

    /// Has `report` told of the steps of any slow build.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = Box::new(report);
        self
    }

    /// Has `report` told if a new snapshot's training run fails. The template still opens.
    #[must_use]
    pub fn on_training_failure(
        mut self,
        report: impl Fn(&TrainingFailure) + Send + Sync + 'static,
    ) -> Self {
        self.training_failure = Box::new(report);
        self
    }

    /// Builds the kernel and the disks if they are missing, which takes minutes but no KVM.
    /// [`open`](Self::open) does so too.
    pub fn prepare(&self) -> Result<()> {
        self.parts().map(drop)
    }

    /// As [`prepare`](Self::prepare), and says where the kernel and the disks are.
    pub fn files(&self) -> Result<TemplateFiles> {
        Ok(self.parts()?.files())
    }

    /// Opens the template, first building whatever is missing, damaged or made for another CPU.
    pub fn open(&self) -> Result<Template> {
        self.check()?;
        let hypervisor = Hypervisor::open()?;
        self.warm(&hypervisor, &self.parts()?)
    }

    fn warm(&self, hypervisor: &Hypervisor, parts: &Parts) -> Result<Template> {
        let mut template = parts.warm(
            hypervisor,
            self.huge_pages,
            &self.progress,
            &self.training_failure,
        )?;
        let start =
            |&(language, count)| Pool::start(template.origin.zygote.clone(), language, count);
        template.pools = self.pools.iter().map(start).collect::<Result<_>>()?;
        Ok(template)
    }

    /// Checks the name and the sizes, and builds nothing.
    pub fn check(&self) -> Result<()> {
        self.templates()?.require(&self.name)?;
        self.check_sizes()
    }

    pub(crate) fn check_sizes(&self) -> Result<()> {
        self.jail.check()?;
        if let Some((_, count)) = self.pools.iter().find(|pool| pool.1 > MAX_POOL) {
            let problem = format!("is {count}, but must be at most {MAX_POOL}");
            return Err(Error::invalid("the size of a pool", problem));
        }
        self.shape.check()
    }

    pub(crate) fn templates(&self) -> Result<Templates> {
        (self.home.as_deref()).map_or_else(Templates::open, Templates::at)
    }

    pub(crate) fn parts(&self) -> Result<Parts> {
        self.check()?;
        let (root, _) = self.templates()?.root(&self.name, &self.progress)?;
        self.parts_on(root, self.shape)
    }

    pub(crate) fn parts_on(&self, root: Root, shape: Shape) -> Result<Parts> {
        let (home, kernel) = (self.templates()?.home, self.kernel.as_deref());
        Parts::gather(
            &home,
            root,
            shape,
            kernel,
            self.jail.clone(),
            &self.progress,
        )
    }
}

impl std::fmt::Debug for TemplateBuilder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("TemplateBuilder");
        fields
            .field("name", &self.name)
            .field("shape", &self.shape)
            .finish_non_exhaustive()
    }
}
