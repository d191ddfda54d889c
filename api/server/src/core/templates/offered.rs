//! One template in one size, which is opened when it is first needed.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use spacelet_vmm::{CpuBaseline, Error, Jail, Language, Progress, Template, TemplateBuilder};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use crate::core::claims::Claim;
use crate::core::records::VmSize;
use crate::sync::{lock, run_detached};
use crate::{Code, Problem, Result};

/// The warning for a jail that has no cgroup.
pub const NO_CGROUP: &str = "no cgroup is delegated, so the host doesn't limit a worker's share of CPU, \
    memory or threads; set Delegate=yes in the systemd unit, or name one in SPACELET_CGROUP";

/// A template under the name by which clients ask for it.
pub struct OfferedTemplate {
    pub name: String,
    pub(super) settings: OfferSettings,
    opened: OnceCell<Template>,
    last_used: Mutex<Instant>,
}

#[derive(Clone)]
pub(super) struct OfferSettings {
    /// The set that has the template.
    pub store: spacelet_vmm::Templates,
    /// Its name there.
    pub source: String,
    /// Changes with each rebuild of a user's template. `None` if no user has built the source.
    pub revision: Option<String>,
    pub is_owned: bool,
    /// Keeps the disks of a key's own template, even if it is rebuilt or removed.
    pub claim: Option<Claim>,
    pub size: VmSize,
    pub max_size: MaxSize,
    pub pool: usize,
    /// Whether it is opened with the server, and never closed.
    pub opens_at_start: bool,
    pub jail: Jail,
    pub cpu_baseline: Option<CpuBaseline>,
}

/// The largest sandbox that a template's builder allows. The key's limits apply too.
///
/// Stored on disk as users' data: add only optional fields.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct MaxSize {
    pub cpus: Option<u8>,
    /// In bytes.
    pub memory: Option<u64>,
}

impl MaxSize {
    pub(super) fn is_unset(&self) -> bool {
        self.cpus.is_none() && self.memory.is_none()
    }

    pub(super) fn check(self, size: VmSize) -> Result<()> {
        let to_mib = |bytes: u64| bytes.div_ceil(1 << 20);
        for (unit, wanted, max) in [
            ("CPUs", size.cpus.into(), self.cpus.map(u64::from)),
            (
                "MiB of memory",
                to_mib(size.memory),
                self.memory.map(to_mib),
            ),
        ] {
            if let Some(max) = max.filter(|&max| wanted > max) {
                return Err(Code::Invalid.because(format!(
                    "{wanted} {unit} is over the template's maximum of {max}"
                )));
            }
        }
        Ok(())
    }
}

impl OfferedTemplate {
    pub(super) fn new(name: String, settings: OfferSettings) -> Self {
        Self {
            name,
            settings,
            opened: OnceCell::new(),
            last_used: Mutex::new(Instant::now()),
        }
    }

    pub fn is_built(&self) -> bool {
        self.settings.revision.is_some()
    }

    /// Whether it belongs to one key, and is not among this machine's templates.
    pub fn is_owned(&self) -> bool {
        self.settings.is_owned
    }

    pub fn opens_at_start(&self) -> bool {
        self.settings.opens_at_start
    }

    /// The name of the library's template that this one is opened from.
    pub fn source(&self) -> &str {
        &self.settings.source
    }

    pub fn size(&self) -> VmSize {
        self.settings.size
    }

    pub fn max_size(&self) -> MaxSize {
        self.settings.max_size
    }

    pub fn builder(&self) -> TemplateBuilder {
        let VmSize { cpus, memory, disk } = self.size();
        Template::builder(self.source())
            .catalog(self.settings.store.clone())
            .cpus(cpus)
            .memory(memory)
            .disk(disk)
            .jail(self.settings.jail.clone())
            .cpu_baseline(self.settings.cpu_baseline)
            .pool(Language::Python, self.settings.pool)
    }

    /// The program and the arguments of its `ENTRYPOINT` and `CMD`.
    pub fn entrypoint(&self) -> Result<Vec<String>> {
        self.settings
            .store
            .entrypoint(self.source(), &[])
            .map_err(|error| match error {
                // The library's message would have the name of a build.
                Error::Invalid { .. } => Code::Invalid.because(format!(
                    "the template {:?} has no ENTRYPOINT and no CMD",
                    self.name
                )),
                error => self.problem(error),
            })
    }

    pub(super) fn last_used(&self) -> Instant {
        *lock(&self.last_used)
    }

    pub(super) fn is_open(&self) -> bool {
        self.opened.initialized()
    }

    pub(super) fn ready_count(&self) -> usize {
        self.opened.get().map_or(0, Template::pooled_count)
    }

    pub(super) fn snapshot_folder(&self) -> Option<PathBuf> {
        Some(self.opened.get()?.snapshot_folder()?.into())
    }

    /// Has an open template keep `count` sandboxes ready, or as many as its `pool` if that is more.
    pub fn keep_ready(&self, language: Option<Language>, mut count: usize) -> Result<()> {
        if language == Some(Language::Python) {
            count = count.max(self.settings.pool);
        }
        if let Some(template) = self.opened.get() {
            template.resize_pool(language, count)?;
        }
        Ok(())
    }

    pub fn if_open(&self) -> Option<Template> {
        *lock(&self.last_used) = Instant::now();
        self.opened.get().cloned()
    }

    /// The first call may build for minutes, and continues even if its caller is dropped.
    pub async fn open(self: &Arc<Self>) -> Result<Template> {
        if let Some(template) = self.if_open() {
            return Ok(template);
        }
        let offered = self.clone();
        run_detached(async move {
            offered
                .opened
                .get_or_try_init(|| offered.open_uncached())
                .await
                .cloned()
        })
        .await
    }

    async fn open_uncached(&self) -> Result<Template> {
        tracing::info!(template = self.name, "opening a template");
        if self.settings.jail.cgroup.is_none() {
            tracing::warn!("{NO_CGROUP}");
        }
        let name = self.name.clone();
        let builder = self.builder().on_progress(move |progress| {
            if let Progress::Warning { message } = progress {
                tracing::warn!(template = name, "{message}");
            }
        });
        let opened = spawn_blocking(move || builder.open()).await?;
        let template = opened.map_err(|error| self.problem(error))?;
        *lock(&self.last_used) = Instant::now();
        for gap in template.jail_gaps() {
            tracing::warn!(
                gap,
                "the jail goes without a layer; `spacelet doctor` has the cure"
            );
        }
        Ok(template)
    }

    fn problem(&self, error: Error) -> Problem {
        match error {
            // The library's message would name all the templates of its set.
            Error::UnknownTemplate { .. } => {
                Code::NotFound.because(format!("the template {:?} has not been built", self.name))
            }
            error => error.into(),
        }
    }
}
