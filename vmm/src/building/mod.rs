//! Builds a user's template: fetches its source, runs the steps that aren't cached and packs the
//! disk. The template is stored only after its warm snapshot has been taken.

mod dial;
mod image;
mod job;
mod recipe;

use std::fs::File;

use spacelet_error::{During, Error, Result, printable};
use spacelet_image::cache::{Cache, Key, Progress};
use spacelet_image::recipe::{self as text, Action, PackageSources, Step};
use spacelet_protocol::{Daemon, Settings};
use tracing::debug_span;

use self::image::{EMPTY_SOURCE, LAYER, LayeredImage};
pub use self::job::BuildJob;
use self::job::{PackageAccess, StepBatch, StepCommand};
pub use self::recipe::Recipe;
use crate::template::{STEP_KIND, TemplateManifest, lock_against_pruning};
use crate::util::{check_name, progress_step, unix_time};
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
        self.build_with(recipe, &|job| self.run_job(job, &recipe.policy, &configure))?;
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
        let cache = templates.home.cache();
        for note in &recipe.content.notes {
            progress(Progress::Output {
                line: printable(note),
            });
        }
        let (mut image, base) =
            LayeredImage::open(&self.name, source, recipe, &templates, &cache, progress)?;
        let plan = Plan::new(recipe, base, &cache)?;
        // The kernel and the empty disk are built first, since the process that runs the job may
        // lack the tools.
        let prepare_and_run = |job: BuildJob| {
            self.inputs_with(job.root.clone().open()?, job.size)?;
            run_job(&job)
        };
        plan.apply(&mut image, &cache, progress, &prepare_and_run)?;

        let root = image.finish(&plan.settings)?;
        prepare_and_run(BuildJob {
            root: root.clone(),
            size: self.size,
            steps: None,
        })?;
        let manifest = TemplateManifest {
            id: root.id,
            checksum: root.checksum.unwrap_or_default(),
            source: printable(source),
            unix_seconds: unix_time().as_secs(),
            settings: plan.settings.to_file(),
        };
        Ok(templates.publish(&self.name, &manifest, &root.path)?)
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
    recipe.content.from.as_deref().ok_or_else(|| {
        Error::invalid(
            "the recipe",
            "names no source; add from = \"base\" or an image",
        )
    })
}

/// A recipe, with all that depends on its source and on this host resolved.
struct Plan<'a> {
    recipe: &'a Recipe,
    steps: Vec<Step>,
    settings: Settings,
    access: PackageAccess,
    sources: PackageSources,
}

impl<'a> Plan<'a> {
    fn new(recipe: &'a Recipe, mut settings: Settings, cache: &Cache) -> Result<Self> {
        let content = &recipe.content;
        let (steps, last) = content.plan(&text::Settings {
            env: settings.env,
            user: settings.user,
            workdir: settings.folder,
        })?;
        settings.env = last.env;
        settings.user = last.user;
        settings.folder = last.workdir;
        for (kept, added) in [
            (&mut settings.python_imports, &content.python_imports),
            (&mut settings.node_imports, &content.node_imports),
        ] {
            kept.retain(|module| !added.contains(module));
            kept.extend_from_slice(added);
        }
        let service = content.service.clone().map(|service| Daemon {
            command: service.command,
            port: service.port,
            ready: service.ready,
        });
        settings.service = service.or(settings.service);

        let sources = PackageSources::discover(&content.indexes, &steps, cache)?;
        let access = PackageAccess {
            rules: [&content.allow[..], &sources.rules].concat(),
            resolve: sources.resolve.clone(),
            env: sources.env.clone(),
            npmrc: sources.npmrc.clone(),
            roots_pem: sources.roots_pem.clone(),
        };
        // Reports a wrong rule before any step runs.
        access.extend_policy(Default::default())?;
        Ok(Self {
            recipe,
            steps,
            settings,
            access,
            sources,
        })
    }

    fn position(&self, index: usize) -> String {
        format!("step {} of {}", index + 1, self.steps.len())
    }

    fn command(&self, index: usize) -> Option<StepCommand> {
        let step = self.steps.get(index)?;
        let Action::Run { argv, settings, .. } = &step.action else {
            return None;
        };
        Some(StepCommand {
            title: printable(&step.title),
            position: self.position(index),
            argv: argv.clone(),
            settings: Settings {
                env: settings.env.clone(),
                user: settings.user.clone().or(Some("0".into())),
                folder: settings.workdir.clone().or(Some("/".into())),
                ..Settings::default()
            },
            sources: self.sources.fingerprint_for(step),
        })
    }

    /// Each step's key holds the id of the result before it, so a change reruns all that follow.
    fn apply<E: From<Error>>(
        &self,
        image: &mut LayeredImage,
        cache: &Cache,
        progress: &dyn Fn(Progress),
        run_job: &dyn Fn(BuildJob) -> Result<(), E>,
    ) -> Result<(), E> {
        // The steps before this index have just been run, so they aren't reported as cached.
        let mut batch_end = 0;
        for (index, Step { title, action }) in self.steps.iter().enumerate() {
            let heading = format!("{}: {}", self.position(index), printable(title));
            let key = self.key(index, &image.top_id)?;
            let mut found = cache.reuse(&key);
            if let Some(old) = found.take_if(|_| index == 0 && !self.recipe.uses_cache) {
                cache.discard(&old).map_err(Error::from)?;
            }
            let entry = match (found, action) {
                (Some(entry), _) if index < batch_end => entry,
                (Some(entry), _) => {
                    progress(progress_step(format!("{heading} (cached)")));
                    entry
                }
                (None, Action::Copy(copy)) => cache.get_or_build(&key, progress, |folder| {
                    progress(progress_step(heading));
                    let layer = File::create(folder.join(LAYER)).during("store a step's files")?;
                    Ok::<_, Error>(copy.write_layer(&self.recipe.context, image.load()?, layer)?)
                })?,
                (None, Action::Run { .. }) => {
                    batch_end = index + self.run_batch(index, image, cache, run_job)?;
                    cache.find(&key).ok_or_else(|| {
                        Error::invalid("the cache", "has lost a step's result; build again")
                    })?
                }
            };
            image.push(&entry, title)?;
        }
        Ok(())
    }

    fn key(&self, index: usize, top_id: &str) -> Result<Key> {
        let key = Key::new(STEP_KIND).with(top_id);
        Ok(match &self.steps[index].action {
            Action::Copy(copy) => key.with(copy.fingerprint(&self.recipe.context)?),
            Action::Run { .. } => match self.command(index) {
                Some(command) => command.key(top_id),
                None => key,
            },
        })
    }

    /// Runs the commands from `index` up to the next copy in one sandbox, and returns their number.
    fn run_batch<E: From<Error>>(
        &self,
        index: usize,
        image: &mut LayeredImage,
        cache: &Cache,
        run_job: &dyn Fn(BuildJob) -> Result<(), E>,
    ) -> Result<usize, E> {
        let commands = Vec::from_iter((index..).map_while(|index| self.command(index)));
        let count = commands.len();
        let (root, packed) = image.disk_for_steps()?;
        run_job(BuildJob {
            root,
            size: self.recipe.size,
            steps: Some(StepBatch {
                top_id: image.top_id.clone(),
                commands,
                timeout: self.recipe.step_timeout,
                byte_limit: self.recipe.import.limits.bytes,
                access: self.access.clone(),
            }),
        })?;
        // The packed disk is as large as the image, and is only of use for retrying a failed step.
        if let Some(entry) = packed {
            let _ = cache.discard(&entry);
        }
        Ok(count)
    }
}
