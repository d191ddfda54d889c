//! Builds a user's template: fetches its source, runs the steps that aren't cached and packs the
//! disk. The template is stored only after its warm snapshot has been taken.

mod access;
mod command;
mod dial;
mod fetching;
mod image;
mod job;
mod mount_cache;
mod mounts;
mod output;
mod recipe;
mod stages;

use spacelet_error::{Error, Result, printable};
use spacelet_image::cache::Progress;
use spacelet_protocol::{Daemon, Settings};
use tracing::debug_span;

pub use self::access::{mirror_policy, public_policy};
use self::fetching::{EMPTY_SOURCE, Fetcher};
pub use self::job::BuildJob;
pub use self::recipe::Recipe;
use self::stages::Build;
use crate::template::{Additions, DiskInfo, StoredDisk, TemplateManifest, lock_against_pruning};
use crate::util::{check_name, unix_time};
use crate::{Hypervisor, SandboxBuilder, Template, TemplateBuilder};

impl TemplateBuilder {
    /// Builds the template of this name from `recipe`, stores it, and opens it.
    ///
    /// It replaces an older template of that name, or hides a built-in template, only if the build
    /// succeeds. Whatever was opened or started from the older template keeps working.
    pub fn build(&self, recipe: &Recipe) -> Result<Template> {
        Hypervisor::open()?.check()?;
        let configure = |sandbox: SandboxBuilder| match recipe.network.clone() {
            Some(network) => sandbox.network(network),
            None => sandbox,
        };
        let policy = recipe.given_policy();
        self.build_with(recipe, &|job| self.run_job(job, &policy, &configure))?;
        self.open()
    }

    /// As [`build`](Self::build), but each part that needs KVM is given to `run_job`, and the
    /// template is not opened. It must have [`Self::run_job`] called, perhaps in another
    /// process that shares the state folder.
    pub fn build_with<E: From<Error>>(
        &self,
        recipe: &Recipe,
        run_job: &dyn Fn(&BuildJob) -> Result<(), E>,
    ) -> Result<(), E> {
        let _span = debug_span!("build_template", name = self.name).entered();
        let progress = &*self.progress;
        let source = validate(self, recipe)?;
        let templates = self.templates()?;
        let _lock = lock_against_pruning(&templates.home)?;
        for note in &recipe.content.notes {
            progress(Progress::Output {
                line: printable(note),
            });
        }
        let access = recipe.access()?;
        // The kernel and the empty disk are built first, since the process that runs the job may
        // lack the tools.
        let prepare_and_run = |job: BuildJob| {
            recipe.check_not_cancelled()?;
            self.inputs_with(job.root.clone().open()?, job.size)?;
            let result = run_job(&job);
            recipe.check_not_cancelled()?;
            result
        };
        let fetcher = Fetcher {
            name: &self.name,
            recipe,
            templates: &templates,
            access: &access,
            progress,
        };
        let mut built =
            Build::new(fetcher, &prepare_and_run).stage(recipe.content.earlier_stages.len())?;
        add_start_up(recipe, &mut built.settings);

        let root = built.image.finish(&built.settings)?.open()?;
        prepare_and_run(BuildJob {
            root: root.info.clone(),
            size: self.size,
            steps: None,
        })?;
        let stored = |disk: &DiskInfo| StoredDisk {
            id: disk.id.clone(),
            checksum: disk.checksum.unwrap_or_default(),
        };
        let manifest = TemplateManifest {
            base: stored(&root.info.base),
            source: printable(source),
            unix_seconds: unix_time().as_secs(),
            settings: built.settings.to_file(),
            additions: Additions {
                top: root.info.top.as_ref().map(stored),
                commands: built.commands,
            },
        };
        Ok(templates.publish(&self.name, &manifest, root)?)
    }
}

/// Checks the name and the sizes, and returns the recipe's source.
fn validate<'a>(builder: &TemplateBuilder, recipe: &'a Recipe) -> Result<&'a str> {
    check_name(&builder.name)?;
    if builder.name == EMPTY_SOURCE {
        return Err(Error::invalid(
            "the name \"scratch\"",
            "stands for the empty image; choose another",
        ));
    }
    builder.check_sizes()?;
    recipe.size.check()?;
    recipe.content.check_imports()?;
    recipe.content.stage.from.as_deref().ok_or_else(|| {
        Error::invalid(
            "the recipe",
            "names no source; add from = \"base\" or an image",
        )
    })
}

/// Adds what the recipe has loaded or started ahead of the snapshot.
fn add_start_up(recipe: &Recipe, settings: &mut Settings) {
    let content = &recipe.content;
    for (kept, added) in [
        (&mut settings.python_imports, &content.python_imports),
        (&mut settings.node_imports, &content.node_imports),
    ] {
        kept.retain(|module| !added.contains(module));
        kept.extend_from_slice(added);
    }
    if let Some(service) = content.service.clone() {
        settings.service = Some(Daemon {
            command: service.command,
            port: service.port,
            ready: service.ready,
        });
    }
    if recipe.ready.is_some() {
        let idle = Daemon {
            command: "exec sleep 2147483647".into(),
            port: None,
            ready: None,
        };
        settings
            .service
            .get_or_insert(idle)
            .ready
            .clone_from(&recipe.ready);
    }
}
