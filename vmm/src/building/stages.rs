//! Builds a recipe's stages, each when it is first needed, and reads the files that steps copy.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::rc::Rc;

use spacelet_error::{During, Error, Result, printable};
use spacelet_image::cache::{Cache, Entry, Key};
use spacelet_image::recipe::{self as text, Action, Copy, Files, Step};

use super::fetching::{Fetcher, Source};
use super::image::{LAYER, LayeredImage};
use super::job::{BuildJob, StepBatch};
use crate::template::STEP_KIND;
use crate::util::progress_step;

type Shared<'a> = Rc<RefCell<Source<'a>>>;

/// What a `FROM` or a `--from` names.
#[derive(Clone, PartialEq, Eq, Hash)]
enum SourceName {
    Stage(usize),
    Image(String),
}

pub(super) struct Build<'a, E> {
    pub(super) fetcher: Fetcher<'a>,
    pub(super) cache: Cache,
    run_job: &'a dyn Fn(BuildJob) -> Result<(), E>,
    sources: RefCell<HashMap<SourceName, Shared<'a>>>,
}

/// The steps of one stage.
pub(super) struct StagePlan {
    pub(super) stage: usize,
    pub(super) steps: Vec<Step>,
    /// Goes before a step's number.
    prefix: String,
}

impl StagePlan {
    pub(super) fn position(&self, index: usize) -> String {
        format!("{}step {} of {}", self.prefix, index + 1, self.steps.len())
    }
}

impl<'a, E: From<Error>> Build<'a, E> {
    pub(super) fn new(
        fetcher: Fetcher<'a>,
        run_job: &'a dyn Fn(BuildJob) -> Result<(), E>,
    ) -> Self {
        Self {
            cache: fetcher.templates.home.cache(),
            fetcher,
            run_job,
            sources: RefCell::default(),
        }
    }

    pub(super) fn stage(&self, index: usize) -> Result<Source<'a>, E> {
        let content = &self.fetcher.recipe.content;
        let stage = content.stage_at(index);
        stage.check().map_err(Error::from)?;
        let from = stage.from.as_deref().unwrap_or_default();
        let mut source = match content.earlier_stage(index, from) {
            Some(earlier) => self.branch(earlier)?,
            None => {
                let folder = self.fetcher.recipe.source_folder();
                self.fetcher
                    .open(from, folder, |error| stage.locate(error))?
            }
        };
        let planned = stage.plan(&text::Settings {
            env: source.settings.env,
            user: source.settings.user,
            workdir: source.settings.folder,
            commands: source.commands,
            arguments: source.arguments,
        });
        let (steps, last) = planned.map_err(Error::from)?;
        source.settings.env = last.env;
        source.settings.user = last.user;
        source.settings.folder = last.workdir;
        source.commands = last.commands;
        source.arguments = last.arguments;
        let plan = StagePlan {
            stage: index,
            steps,
            prefix: if content.earlier_stages.is_empty() {
                String::new()
            } else {
                format!("stage {}, ", index + 1)
            },
        };
        self.apply(&plan, &mut source.image)?;
        Ok(source)
    }

    fn branch(&self, index: usize) -> Result<Source<'a>, E> {
        let shared = self.shared(SourceName::Stage(index), || self.stage(index))?;
        let source = shared.borrow();
        Ok(Source {
            image: source.image.branch(),
            settings: source.settings.clone(),
            commands: source.commands.clone(),
            arguments: source.arguments.clone(),
        })
    }

    fn shared(
        &self,
        name: SourceName,
        open: impl FnOnce() -> Result<Source<'a>, E>,
    ) -> Result<Shared<'a>, E> {
        if let Some(found) = self.sources.borrow().get(&name) {
            return Ok(found.clone());
        }
        let opened = Rc::new(RefCell::new(open()?));
        self.sources.borrow_mut().insert(name, opened.clone());
        Ok(opened)
    }

    /// The stage or the image that a copy in the stage `index` reads, if it doesn't read the context.
    fn origin(&self, index: usize, copy: &Copy) -> Result<Option<Shared<'a>>, E> {
        let Some(from) = copy.from() else {
            return Ok(None);
        };
        let recipe = self.fetcher.recipe;
        let by_number = from.parse().ok().filter(|&number| number < index);
        let origin = match recipe.content.earlier_stage(index, from).or(by_number) {
            Some(earlier) => self.shared(SourceName::Stage(earlier), || self.stage(earlier)),
            None => self.shared(SourceName::Image(from.into()), || {
                Ok(self
                    .fetcher
                    .open(from, &recipe.context, |error| copy.locate(error))?)
            }),
        };
        origin.map(Some)
    }

    /// A text that changes with all that `copy` takes, and its files if they had to be listed for that.
    pub(super) fn fingerprint(
        &self,
        stage: usize,
        copy: &Copy,
    ) -> Result<(String, Option<Files>), E> {
        let (origin_id, files) = match self.origin(stage, copy)? {
            Some(origin) => (origin.borrow().image.top_id.clone(), None),
            None => (String::new(), Some(self.files(stage, copy)?)),
        };
        let fingerprint = copy.fingerprint(files.as_ref()).map_err(Error::from)?;
        Ok((
            Key::new("copy").with(fingerprint).with(origin_id).name(),
            files,
        ))
    }

    pub(super) fn files(&self, stage: usize, copy: &Copy) -> Result<Files, E> {
        let files = match self.origin(stage, copy)? {
            Some(origin) => copy.read_image(origin.borrow_mut().image.tree()?),
            None => {
                let options = self.fetcher.download_options()?;
                let download = |url: &str, checksum: Option<&str>| {
                    self.fetcher.download(url, checksum, &options)
                };
                copy.read_context(&self.fetcher.recipe.build_context(), &download)
            }
        };
        Ok(files.map_err(Error::from)?)
    }

    pub(super) fn scratch(&self) -> PathBuf {
        self.fetcher.templates.home.layer_folder()
    }

    /// Each step's key holds the id of the result before it, so a change reruns all that follow.
    fn apply(&self, plan: &StagePlan, image: &mut LayeredImage) -> Result<(), E> {
        let recipe = self.fetcher.recipe;
        let progress = self.fetcher.progress;
        // The steps before this index have just been run, so they aren't reported as cached.
        let mut batch_end = 0;
        for (index, Step { title, action }) in plan.steps.iter().enumerate() {
            recipe.check_not_cancelled()?;
            let heading = format!("{}: {}", plan.position(index), printable(title));
            let key = recipe.import.key(STEP_KIND).with(&image.top_id);
            let (key, files) = match action {
                Action::Run(run) => (self.command(plan, index, run)?.key(&image.top_id), None),
                Action::Copy(copy) => {
                    let (fingerprint, files) = self.fingerprint(plan.stage, copy)?;
                    (key.with(fingerprint), files)
                }
                Action::AddAccount(account) => (key.with("account").with(&account.name), None),
            };
            let mut found = self.cache.reuse(&key);
            if let Some(old) = found.take_if(|_| index == 0 && !recipe.uses_cache) {
                self.cache.discard(&old).map_err(Error::from)?;
            }
            let entry = match (found, action) {
                (Some(entry), _) if index < batch_end => entry,
                (Some(entry), _) => {
                    progress(progress_step(format!("{heading} (cached)")));
                    entry
                }
                (None, Action::Copy(copy)) => {
                    let files = files.map_or_else(|| self.files(plan.stage, copy), Ok)?;
                    self.write_layer(&key, heading, |layer| {
                        Ok(copy.write_layer(files, image.tree()?, &self.scratch(), layer)?)
                    })?
                }
                (None, Action::AddAccount(account)) => {
                    self.write_layer(&key, heading, |layer| {
                        Ok(account.write_layer(image.tree()?, layer)?)
                    })?
                }
                (None, Action::Run(_)) => {
                    batch_end = index + self.run_batch(plan, index, image)?;
                    let lost =
                        || Error::invalid("the cache", "has lost a step's result; build again");
                    self.cache.find(&key).ok_or_else(lost)?
                }
            };
            image.push(&entry, title)?;
        }
        Ok(())
    }

    fn write_layer(
        &self,
        key: &Key,
        heading: String,
        write: impl FnOnce(File) -> Result<()>,
    ) -> Result<Entry> {
        let progress = self.fetcher.progress;
        self.cache.get_or_build(key, progress, |folder| {
            progress(progress_step(heading));
            write(File::create(folder.join(LAYER)).during("store a step's files")?)
        })
    }

    /// Runs the commands from `first` up to the next other step in one sandbox, and returns their number.
    fn run_batch(
        &self,
        plan: &StagePlan,
        first: usize,
        image: &mut LayeredImage,
    ) -> Result<usize, E> {
        let recipe = self.fetcher.recipe;
        let runs = plan
            .steps
            .iter()
            .enumerate()
            .skip(first)
            .map_while(|(index, step)| match &step.action {
                Action::Run(run) => Some((index, run)),
                _ => None,
            });
        let runs = Vec::from_iter(runs);
        let commands = runs
            .iter()
            .map(|&(index, run)| self.command(plan, index, run));
        let steps = StepBatch {
            top_id: image.top_id.clone(),
            commands: commands.collect::<Result<_, E>>()?,
            timeout: recipe.step_timeout,
            byte_limit: recipe.import.limits.bytes,
            access: self.fetcher.access.clone(),
            is_cancelled: recipe.import.is_cancelled.clone(),
        };
        let staged = self.stage_mounts(plan.stage, &runs, &steps.commands)?;
        image.with_disks(staged.as_ref(), |root| {
            (self.run_job)(BuildJob {
                root,
                size: recipe.size,
                steps: Some(steps),
            })
        })?;
        Ok(runs.len())
    }
}
