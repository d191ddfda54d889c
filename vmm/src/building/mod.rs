//! Builds a user's template: fetches its source, runs what steps aren't cached, packs the disk,
//! and gives it its name only once it has been seen to start.

mod dial;
mod job;
mod recipe;
mod stack;

use std::fs::File;

use spacelet_error::{During, Error, Result, printable};
use spacelet_image::cache::{Cache, Key, Progress};
use spacelet_image::recipe::{self as text, Action, PackageSources, Step};
use spacelet_protocol::{Daemon, Settings};

pub use self::job::BuildJob;
use self::job::{Access, Command, Steps};
pub use self::recipe::Recipe;
use self::stack::{EMPTY_SOURCE, LAYER, Stack};
use crate::template::{Record, STEP_KIND, hold_off_pruning};
use crate::util::{check_name, progress_step, since_1970};
use crate::{Hypervisor, SandboxBuilder, Template, TemplateBuilder};

impl TemplateBuilder {
    /// Builds the template of this name from `recipe`, stores it, and opens it.
    ///
    /// It replaces an older template of that name, or stands in for a built-in one, only if all
    /// goes well. Whatever was opened or started from the older one goes on as it was.
    pub fn build(&self, recipe: &Recipe) -> Result<Template> {
        Hypervisor::open()?.check()?;
        let equip = |sandbox: SandboxBuilder| match recipe.network.clone() {
            Some(network) => sandbox.network(network),
            None => sandbox,
        };
        self.build_with(recipe, &|job| self.run_job(job, &recipe.policy, &equip))?;
        self.open()
    }

    /// As [`build`](Self::build), but each part that needs KVM is given to `run_job`, and the
    /// template is not opened. `run_job` has [`run_job`](Self::run_job) called, perhaps in another
    /// process that shares the state folder.
    pub fn build_with<E: From<Error>>(
        &self,
        recipe: &Recipe,
        run_job: &dyn Fn(&BuildJob) -> Result<(), E>,
    ) -> Result<(), E> {
        let (name, progress) = (&*self.name, &*self.progress);
        let source = check(self, recipe)?;
        let templates = self.templates()?;
        let (_lock, cache) = (hold_off_pruning(&templates.home)?, templates.home.cache());
        for note in &recipe.content.notes {
            progress(Progress::Output {
                line: printable(note),
            });
        }
        let (mut stack, base) =
            Stack::open((name, source), recipe, (&templates, &cache), progress)?;
        let plan = Plan::new(recipe, base, &cache)?;
        // The tools that build the kernel and format disks may be only here.
        let hand_over = |job: BuildJob| {
            self.parts_on(job.root.clone().open()?, job.machine)?;
            run_job(&job)
        };
        plan.apply(&mut stack, &cache, progress, &hand_over)?;

        let root = stack.finish(&plan.settings)?;
        hand_over(BuildJob {
            root: root.clone(),
            machine: self.shape,
            steps: None,
        })?;
        let record = Record {
            id: root.id,
            checksum: root.checksum.unwrap_or_default(),
            source: printable(source),
            unix_seconds: since_1970().as_secs(),
            settings: plan.settings.to_file(),
        };
        Ok(templates.publish(name, &record, &root.path)?)
    }
}

/// Returns the source.
fn check<'a>(builder: &TemplateBuilder, recipe: &'a Recipe) -> Result<&'a str> {
    check_name(&builder.name)?;
    if builder.name == EMPTY_SOURCE {
        return Err(Error::invalid(
            "the name \"scratch\"",
            "stands for the empty image; choose another",
        ));
    }
    builder.check_sizes()?;
    recipe.machine.check()?;
    (recipe.content.from.as_deref()).ok_or_else(|| {
        Error::invalid(
            "the recipe",
            "names no source; add from = \"base\" or an image",
        )
    })
}

/// A recipe, with all that depends on its source and on this machine settled.
struct Plan<'a> {
    recipe: &'a Recipe,
    steps: Vec<Step>,
    settings: Settings,
    access: Access,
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
        (settings.env, settings.user, settings.folder) = (last.env, last.user, last.workdir);
        for (kept, added) in [
            (&mut settings.python_imports, &content.python_imports),
            (&mut settings.node_imports, &content.node_imports),
        ] {
            kept.retain(|module| !added.contains(module));
            kept.extend_from_slice(added);
        }
        let service = content.service.clone().map(|it| Daemon {
            command: it.command,
            port: it.port,
            ready: it.ready,
        });
        settings.service = service.or(settings.service);

        let sources = PackageSources::discover(&content.indexes, &steps, cache)?;
        let access = Access {
            rules: [&content.allow[..], &sources.rules].concat(),
            resolve: sources.resolve.clone(),
            env: sources.env.clone(),
            npmrc: sources.npmrc.clone(),
            roots_pem: sources.roots_pem.clone(),
        };
        access.widen(Default::default())?;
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

    fn command(&self, index: usize) -> Option<Command> {
        let step = self.steps.get(index)?;
        let Action::Run { argv, settings, .. } = &step.action else {
            return None;
        };
        Some(Command {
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
        stack: &mut Stack,
        cache: &Cache,
        progress: &dyn Fn(Progress),
        elsewhere: &dyn Fn(BuildJob) -> Result<(), E>,
    ) -> Result<(), E> {
        // Steps before this one have just been run.
        let mut fresh_until = 0;
        for (index, Step { title, action }) in self.steps.iter().enumerate() {
            let heading = format!("{}: {}", self.position(index), printable(title));
            let key = self.key(index, &stack.tip)?;
            let mut found = cache.reuse(&key);
            if let Some(old) = found.take_if(|_| index == 0 && !self.recipe.uses_cache) {
                cache.discard(&old).map_err(Error::from)?;
            }
            let entry = match (found, action) {
                (Some(entry), _) if index < fresh_until => entry,
                (Some(entry), _) => {
                    progress(progress_step(format!("{heading} (cached)")));
                    entry
                }
                (None, Action::Copy(copy)) => cache.get_or_build(&key, progress, |folder| {
                    progress(progress_step(heading));
                    let layer = File::create(folder.join(LAYER)).during("store a step's files")?;
                    Ok::<_, Error>(copy.write_layer(&self.recipe.context, stack.read()?, layer)?)
                })?,
                (None, Action::Run { .. }) => {
                    fresh_until = index + self.run_from(index, stack, cache, elsewhere)?;
                    let lost =
                        || Error::invalid("the cache", "has lost a step's result; build again");
                    cache.find(&key).ok_or_else(lost)?
                }
            };
            stack.push(&entry, title)?;
        }
        Ok(())
    }

    fn key(&self, index: usize, tip: &str) -> Result<Key> {
        let key = Key::new(STEP_KIND).with(tip);
        Ok(match &self.steps[index].action {
            Action::Copy(copy) => key.with(copy.fingerprint(&self.recipe.context)?),
            Action::Run { .. } => self.command(index).map_or(key, |it| it.key(tip)),
        })
    }

    /// Runs the commands from `index` up to the next copy in one sandbox, and counts them.
    fn run_from<E: From<Error>>(
        &self,
        index: usize,
        stack: &mut Stack,
        cache: &Cache,
        elsewhere: &dyn Fn(BuildJob) -> Result<(), E>,
    ) -> Result<usize, E> {
        let commands = Vec::from_iter((index..).map_while(|index| self.command(index)));
        let (count, (root, staged)) = (commands.len(), stack.stage()?);
        elsewhere(BuildJob {
            root,
            machine: self.recipe.machine,
            steps: Some(Steps {
                tip: stack.tip.clone(),
                commands,
                timeout: self.recipe.step_timeout,
                byte_limit: self.recipe.import.limits.bytes,
                access: self.access.clone(),
            }),
        })?;
        // It is as large as the image, and of use only for trying a failed step again.
        let _ = staged.map(|entry| cache.discard(&entry));
        Ok(count)
    }
}
