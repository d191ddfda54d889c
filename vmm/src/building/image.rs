//! The image so far: a source, and the layers that steps have put on it.

use std::fs::File;
use std::path::{Component, Path, PathBuf};

use spacelet_error::{During, Error, Result};
use spacelet_image::ROOT_DISK;
use spacelet_image::cache::{Cache, Entry, Key, Progress};
use spacelet_image::recipe::Lookup;
use spacelet_image::source::{self, Source};
use spacelet_image::tree::Tree;
use spacelet_protocol::{CA_BUNDLES, SETTINGS_FILE, Settings};

use super::{Recipe, dial};
use crate::Templates;
use crate::template::{DISK_KIND, RootDiskInfo, built_in_recipe};
use crate::util::progress_step;

/// The file in a step's cache entry.
pub(super) const LAYER: &str = "layer.tar";
/// As in a Dockerfile, the image that holds nothing.
pub(super) const EMPTY_SOURCE: &str = "scratch";
/// Raised when the same layers give a different disk.
const DISK_REVISION: u32 = 2;

pub(super) struct LayeredImage<'a> {
    cache: &'a Cache,
    scratch: PathBuf,
    progress: &'a dyn Fn(Progress),
    /// Identifies the image's whole contents: the id of its source, or of its last step's result.
    pub(super) top_id: String,
    /// The source template's disk, as long as no step has changed it.
    unchanged_disk: Option<RootDiskInfo>,
    tree: Tree,
    /// The disk and the layers that `tree` lacks. They are read late, since a cached build needs
    /// none.
    pending_disk: Option<PathBuf>,
    pending_layers: Vec<(File, String)>,
}

impl<'a> LayeredImage<'a> {
    /// Fetches `source` for the template `name`. Also returns the settings that the source has.
    pub(super) fn open(
        name: &str,
        source: &str,
        recipe: &Recipe,
        templates: &Templates,
        cache: &'a Cache,
        progress: &'a dyn Fn(Progress),
    ) -> Result<(Self, Settings)> {
        let mut image = Self {
            cache,
            scratch: templates.home.layer_folder(),
            progress,
            top_id: EMPTY_SOURCE.into(),
            unchanged_disk: None,
            tree: Tree::new(recipe.import.limits),
            pending_disk: None,
            pending_layers: Vec::new(),
        };
        // A template never builds on its own previous version, or each rebuild would add to the
        // last.
        let template = match built_in_recipe(source) {
            _ if source != name && templates.is_user_template(source) => {
                Some(templates.root(source, progress)?)
            }
            Some(_) => Some(templates.built_in_root(source, progress)?),
            None => None,
        };
        if let Some((root, settings)) = template {
            image.top_id = root.info.id.clone();
            image.pending_disk = Some(root.info.path.clone());
            image.unchanged_disk = Some(root.info);
            return Ok((image, settings));
        }
        // As in Docker, an image that names no account runs as root.
        let mut settings = Settings {
            user: Some("root".into()),
            ..Settings::default()
        };
        if source != EMPTY_SOURCE {
            let imported = import(source, recipe, cache, progress)?;
            for layer in &imported.layers {
                image.add_layer(&layer.path, format!("the layer {}", layer.digest))?;
            }
            image.top_id = imported.layers.iter().map(|layer| &*layer.digest).collect();
            settings.env = imported.env;
            settings.folder = imported.workdir;
            settings.user = imported.user.or(settings.user);
        }
        Ok((image, settings))
    }

    pub(super) fn push(&mut self, step: &Entry, title: &str) -> Result<()> {
        self.top_id = step.id().into();
        self.unchanged_disk = None;
        self.add_layer(&step.path().join(LAYER), format!("the result of {title}"))
    }

    fn add_layer(&mut self, layer: &Path, what: String) -> Result<()> {
        let file = File::open(layer).during(format_args!("open {layer:?}"))?;
        self.pending_layers.push((file, what));
        Ok(())
    }

    /// Applies the pending disk and layers to the tree.
    pub(super) fn load(&mut self) -> Result<&Self> {
        if self.pending_disk.is_some() || !self.pending_layers.is_empty() {
            (self.progress)(progress_step("reading the image"));
        }
        if let Some(disk) = self.pending_disk.take() {
            self.tree.apply_disk(&disk, &self.scratch)?;
        }
        for (layer, what) in self.pending_layers.drain(..) {
            self.tree.apply(layer, &what)?;
        }
        Ok(self)
    }

    /// A disk on which steps can run, and its cache entry if it was packed just for them.
    pub(super) fn disk_for_steps(&mut self) -> Result<(RootDiskInfo, Option<Entry>)> {
        if let Some(disk) = &self.unchanged_disk {
            return Ok((disk.clone(), None));
        }
        let entry = self.pack(None)?;
        Ok((RootDiskInfo::in_entry(&entry), Some(entry)))
    }

    pub(super) fn finish(mut self, settings: &Settings) -> Result<RootDiskInfo> {
        Ok(RootDiskInfo::in_entry(
            &self.pack(Some(settings.to_file()))?,
        ))
    }

    /// Programs are sent to the system's bundle, even those that come with roots of their own. So
    /// an image without one gets this machine's.
    fn add_missing_roots(&mut self) -> Result<()> {
        let has_bundle = |path: &str| self.tree.is_file(Path::new(path));
        if !CA_BUNDLES.into_iter().any(has_bundle) {
            let roots = spacelet_image::system_roots_pem();
            self.tree.write(Path::new(CA_BUNDLES[0]), roots)?;
        }
        Ok(())
    }

    fn pack(&mut self, settings: Option<Vec<u8>>) -> Result<Entry> {
        let key = Key::new(DISK_KIND)
            .with(DISK_REVISION.to_le_bytes())
            .with(&self.top_id)
            .with(settings.as_deref().unwrap_or_default());
        self.cache.get_or_build(&key, self.progress, |folder| {
            self.load()?;
            self.add_missing_roots()?;
            if let Some(settings) = settings {
                self.tree.write(Path::new(SETTINGS_FILE), settings)?;
            }
            Ok(self.tree.pack(&folder.join(ROOT_DISK), self.progress)?)
        })
    }
}

impl Lookup for LayeredImage<'_> {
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
    let folder = if recipe.is_confined {
        &recipe.context
    } else {
        &recipe.source_folder
    };
    // Checked before parsing, since the parser's errors would reveal which paths exist.
    let escapes = |part: &str| {
        Path::new(part)
            .components()
            .any(|component| matches!(component, Component::RootDir | Component::ParentDir))
    };
    if recipe.is_confined && text.trim_start_matches("docker://").split(':').any(escapes) {
        return Err(Error::invalid(
            format!("the source {text:?}"),
            "must be a template, an image, or one of the files sent",
        ));
    }
    let mut options = recipe.import.clone();
    options.dial = recipe.network.clone().map(dial::dialer).transpose()?;
    Ok(source::import(
        &Source::parse(text, folder)?,
        cache,
        &options,
        progress,
    )?)
}
