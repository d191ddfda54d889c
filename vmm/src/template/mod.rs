//! Templates: the machines from which sandboxes start, and the files that they are made from.

mod builder;
mod catalog;
mod cold;
mod inputs;
mod manifest;
mod probe;
mod prune;
mod root_disk;
mod size;
mod training;
mod training_programs;
pub(crate) mod working_set_file;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use spacelet_error::{Error, Result};

pub use self::builder::TemplateBuilder;
pub(crate) use self::catalog::TemplateContents;
pub use self::catalog::{TemplateInfo, Templates};
pub use self::cold::ColdTemplate;
pub use self::inputs::TemplateFiles;
pub(crate) use self::manifest::{Additions, StoredDisk, TemplateManifest};
pub use self::prune::{CacheBudget, Unused};
pub(crate) use self::prune::{MOUNT_CACHE_KIND, STEP_KIND, lock_against_pruning};
pub use self::root_disk::{BUILT_IN_TEMPLATES, built_in_recipe};
pub(crate) use self::root_disk::{DISK_KIND, DiskInfo, RootDisk, RootDiskInfo};
pub(crate) use self::size::MachineSize;
use crate::sandbox::{Language, Mode, Pools, Sandbox, SandboxBuilder};
use crate::saving::SandboxSource;

const POOL_FILL_TIMEOUT: Duration = Duration::from_secs(600);

/// A machine with its interpreters running, saved and ready to be copied.
///
/// Opening one starts a small helper process and the proxy's threads, so keep it and share it: it
/// is cheap to clone. They end when the template and all its sandboxes are dropped, or this process
/// dies.
#[derive(Debug, Clone)]
pub struct Template {
    source: SandboxSource,
    pools: Arc<Pools>,
    snapshot_folder: Option<Arc<Path>>,
}

impl Template {
    pub(crate) fn new(source: SandboxSource) -> Self {
        Self {
            source,
            pools: Arc::default(),
            snapshot_folder: None,
        }
    }

    /// Starts a fresh sandbox that may connect nowhere. It returns while the restore is under way,
    /// so that the first request can be waiting when the guest wakes. If the restore fails, that
    /// request fails.
    pub fn start(&self) -> Result<Sandbox> {
        self.sandbox().start()
    }

    /// Prepares to start a sandbox with a network policy or other settings.
    pub fn sandbox(&self) -> SandboxBuilder {
        SandboxBuilder::new(self.source.clone()).pools(self.pools.clone())
    }

    /// The layers of the workers' jail that this host refused, each with the reason.
    /// Seccomp is never among them: without it the template doesn't open.
    pub fn jail_gaps(&self) -> &[String] {
        &self.source.zygote.jail_gaps
    }

    /// The folder of the snapshot that its sandboxes restore. `None` if the snapshot has no folder,
    /// as for a template that was made from a sandbox.
    pub fn snapshot_folder(&self) -> Option<&Path> {
        self.snapshot_folder.as_deref()
    }

    /// Sets the size of a [pool](TemplateBuilder::pool), which then grows or shrinks in the
    /// background. The pool without a language serves only starts that name none.
    ///
    /// A template that was made from a sandbox can have no pool.
    pub fn resize_pool(&self, language: Option<Language>, count: usize) -> Result<()> {
        if self.source.chain.is_captured() {
            let problem = "was made from a sandbox, and so can have no pool";
            return Err(Error::invalid("the template", problem));
        }
        self.pools.resize(&self.source.zygote, language, count)
    }

    /// How many sandboxes are waiting in its [pools](TemplateBuilder::pool).
    pub fn pooled_count(&self) -> usize {
        self.pools.count()
    }

    /// Waits until each of its [pools](TemplateBuilder::pool) has its size, for at most ten minutes.
    pub fn wait_for_pools(&self) {
        self.pools.wait_until_full(POOL_FILL_TIMEOUT);
    }
}

impl<M: Mode> Sandbox<M> {
    /// A template whose sandboxes are [forks](Self::fork) of this sandbox as it is now, to be
    /// started at any later time and with settings of their own. It lives in this process alone.
    pub fn to_template(&self) -> M::Result<'static, Template> {
        self.capture(Template::new)
    }
}
