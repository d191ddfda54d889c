//! The image so far: a source, and the layers that steps have put on it.

use std::fs::File;
use std::path::{Component, Path, PathBuf};

use spacelet_error::{During, Error, Result};
use spacelet_image::ROOT_DISK;
use spacelet_image::cache::{Cache, Entry, Key, Progress};
use spacelet_image::recipe::Lookup;
use spacelet_image::source::{self, Source};
use spacelet_image::tree::Tree;
use spacelet_protocol::{SETTINGS_FILE, Settings};

use super::{Recipe, dial};
use crate::Templates;
use crate::template::{DISK_KIND, Place, built_in_recipe};
use crate::util::progress_step;

/// The file in a step's entry.
pub(super) const LAYER: &str = "layer.tar";
/// As in a Dockerfile, the image that holds nothing.
pub(super) const EMPTY_SOURCE: &str = "scratch";

pub(super) struct Stack<'a> {
    cache: &'a Cache,
    scratch: PathBuf,
    progress: &'a dyn Fn(Progress),
    /// Names all that is in it.
    pub(super) tip: String,
    /// A template's disk that is all of it.
    whole: Option<Place>,
    tree: Tree,
    /// What `tree` lacks. Reading it is put off, since a cached build needs none of it.
    unread_disk: Option<PathBuf>,
    unread_layers: Vec<(File, String)>,
}

impl<'a> Stack<'a> {
    /// Fetches the source of the template `name`, and gives its settings too.
    pub(super) fn open(
        (name, source): (&str, &str),
        recipe: &Recipe,
        (templates, cache): (&Templates, &'a Cache),
        progress: &'a dyn Fn(Progress),
    ) -> Result<(Self, Settings)> {
        let mut stack = Self {
            cache,
            scratch: templates.home.layer_folder(),
            progress,
            tip: EMPTY_SOURCE.into(),
            whole: None,
            tree: Tree::new(recipe.import.limits),
            unread_disk: None,
            unread_layers: Vec::new(),
        };
        // Never its own older self, or each rebuild would add to the last.
        let template = match built_in_recipe(source) {
            _ if source != name && templates.has_own(source) => {
                Some(templates.root(source, progress)?)
            }
            Some(_) => Some(templates.built_in_root(source, progress)?),
            None => None,
        };
        if let Some((root, settings)) = template {
            (stack.tip, stack.unread_disk) = (root.place.id.clone(), Some(root.place.path.clone()));
            stack.whole = Some(root.place);
            return Ok((stack, settings));
        }
        // As in Docker, an image that names no account runs as root.
        let mut settings = Settings {
            user: Some("root".into()),
            ..Settings::default()
        };
        if source != EMPTY_SOURCE {
            let image = import(source, recipe, cache, progress)?;
            for layer in &image.layers {
                stack.add(&layer.path, format!("the layer {}", layer.digest))?;
            }
            stack.tip = String::from_iter(image.layers.iter().map(|it| &*it.digest));
            (settings.env, settings.folder) = (image.env, image.workdir);
            settings.user = image.user.or(settings.user);
        }
        Ok((stack, settings))
    }

    pub(super) fn push(&mut self, step: &Entry, title: &str) -> Result<()> {
        (self.tip, self.whole) = (step.id().into(), None);
        self.add(&step.path().join(LAYER), format!("the result of {title}"))
    }

    fn add(&mut self, layer: &Path, what: String) -> Result<()> {
        let file = File::open(layer).during(format_args!("open {layer:?}"))?;
        self.unread_layers.push((file, what));
        Ok(())
    }

    pub(super) fn read(&mut self) -> Result<&Self> {
        if self.unread_disk.is_some() || !self.unread_layers.is_empty() {
            (self.progress)(progress_step("reading the image"));
        }
        if let Some(disk) = self.unread_disk.take() {
            self.tree.apply_disk(&disk, &self.scratch)?;
        }
        for (layer, what) in self.unread_layers.drain(..) {
            self.tree.apply(layer, &what)?;
        }
        Ok(self)
    }

    /// A disk on which steps can run, and its entry if it was made for them.
    pub(super) fn stage(&mut self) -> Result<(Place, Option<Entry>)> {
        if let Some(whole) = &self.whole {
            return Ok((whole.clone(), None));
        }
        let entry = self.pack(None)?;
        Ok((Place::in_entry(&entry), Some(entry)))
    }

    pub(super) fn finish(mut self, settings: &Settings) -> Result<Place> {
        Ok(Place::in_entry(&self.pack(Some(settings.to_file()))?))
    }

    fn pack(&mut self, settings: Option<Vec<u8>>) -> Result<Entry> {
        let key =
            (Key::new(DISK_KIND).with(&self.tip)).with(settings.as_deref().unwrap_or_default());
        self.cache.get_or_build(&key, self.progress, |folder| {
            self.read()?;
            if let Some(settings) = settings {
                self.tree.write(Path::new(SETTINGS_FILE), settings)?;
            }
            Ok(self.tree.pack(&folder.join(ROOT_DISK), self.progress)?)
        })
    }
}

impl Lookup for Stack<'_> {
    fn is_folder(&self, path: &Path) -> bool {
        self.tree.is_folder(path)
    }

    fn is_link(&self, path: &Path) -> bool {
        self.tree.is_link(path)
    }

    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        self.tree.read(path)
    }
}

fn import(
    text: &str,
    recipe: &Recipe,
    cache: &Cache,
    progress: &dyn Fn(Progress),
) -> Result<source::Image> {
    let refusal = || {
        Error::invalid(
            format!("the source {text:?}"),
            "must be a template, an image, or one of the files sent",
        )
    };
    let folder = match recipe.is_confined {
        true => &recipe.context,
        false => &recipe.source_folder,
    };
    // Ahead of the parser, whose errors would tell which paths exist.
    let leaves = |part: &str| {
        Path::new(part)
            .components()
            .any(|it| matches!(it, Component::RootDir | Component::ParentDir))
    };
    if recipe.is_confined && text.trim_start_matches("docker://").split(':').any(leaves) {
        return Err(refusal());
    }
    let mut options = recipe.import.clone();
    options.dial = recipe.network.clone().map(dial::through).transpose()?;
    Ok(source::import(
        &Source::parse(text, folder)?,
        cache,
        &options,
        progress,
    )?)
}
