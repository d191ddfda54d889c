//! The image so far: a source, and the layers that steps have put on it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use spacelet_error::{During, Result};
use spacelet_image::ROOT_DISK;
use spacelet_image::cache::{Entry, Key, Progress};
use spacelet_image::source::{self, Options};
use spacelet_image::tree::Tree;
use spacelet_protocol::control::STAGED_FOLDER;
use spacelet_protocol::{CA_BUNDLES, SETTINGS_FILE, Settings};

use crate::home::Home;
use crate::template::{DISK_KIND, DiskInfo, RootDiskInfo};
use crate::util::{progress_step, random_bytes};

/// The file in a step's cache entry.
pub(super) const LAYER: &str = "layer.tar";
/// Raised when the same layers give a different disk.
const DISK_REVISION: u32 = 3;

/// A tar, which stays readable if the cache drops it.
#[derive(Clone)]
struct Layer {
    file: Rc<File>,
    /// How errors name it.
    what: String,
}

#[derive(Clone)]
enum Origin {
    Template(RootDiskInfo),
    Image { id: String, layers: Vec<Layer> },
}

pub(super) struct LayeredImage<'a> {
    home: &'a Home,
    options: &'a Options,
    progress: &'a dyn Fn(Progress),
    origin: Origin,
    changes: Vec<Layer>,
    /// Identifies the image's whole contents: the id of its source, or of its last step's result.
    pub(super) top_id: String,
    /// It is read late, since a cached build needs none.
    tree: Option<Tree>,
    /// How many of `changes` the tree has.
    applied_count: usize,
}

impl Layer {
    fn open(path: &Path, what: String) -> Result<Self> {
        let file = File::open(path).during(format_args!("open {what}"))?.into();
        Ok(Self { file, what })
    }

    fn apply_to(&self, tree: &mut Tree) -> Result<()> {
        let file = self
            .file
            .try_clone()
            .during(format_args!("open {}", self.what))?;
        Ok(tree.apply(file, &self.what)?)
    }
}

impl<'a> LayeredImage<'a> {
    pub(super) fn empty(
        home: &'a Home,
        options: &'a Options,
        progress: &'a dyn Fn(Progress),
    ) -> Self {
        Self {
            home,
            options,
            progress,
            origin: Origin::Image {
                id: String::new(),
                layers: Vec::new(),
            },
            changes: Vec::new(),
            top_id: String::new(),
            tree: None,
            applied_count: 0,
        }
    }

    pub(super) fn start_from_template(&mut self, root: RootDiskInfo) {
        self.top_id = root.id().into();
        self.origin = Origin::Template(root);
    }

    pub(super) fn start_from_layers(&mut self, layers: &[source::Layer]) -> Result<()> {
        let open =
            |layer: &source::Layer| Layer::open(&layer.path, format!("the layer {}", layer.digest));
        self.top_id = layers.iter().map(|layer| &*layer.digest).collect();
        self.origin = Origin::Image {
            id: self.top_id.clone(),
            layers: layers.iter().map(open).collect::<Result<_>>()?,
        };
        Ok(())
    }

    /// A copy, for another stage to change.
    pub(super) fn branch(&self) -> Self {
        Self {
            origin: self.origin.clone(),
            changes: self.changes.clone(),
            top_id: self.top_id.clone(),
            ..Self::empty(self.home, self.options, self.progress)
        }
    }

    pub(super) fn push(&mut self, step: &Entry, title: &str) -> Result<()> {
        self.top_id = step.id().into();
        self.changes.push(Layer::open(
            &step.path().join(LAYER),
            format!("the result of {title}"),
        )?);
        Ok(())
    }

    /// The image's files, with all its layers.
    pub(super) fn tree(&mut self) -> Result<&mut Tree> {
        let mut tree = match self.tree.take() {
            Some(tree) => tree,
            None => self.read_origin()?,
        };
        for layer in &self.changes[self.applied_count..] {
            layer.apply_to(&mut tree)?;
        }
        self.applied_count = self.changes.len();
        Ok(self.tree.insert(tree))
    }

    fn read_origin(&self) -> Result<Tree> {
        let mut tree = self.read_base()?;
        tree.end_base();
        if let Origin::Template(RootDiskInfo { top: Some(top), .. }) = &self.origin {
            tree.apply_disk(&top.path, &self.scratch())?;
        }
        Ok(tree)
    }

    fn read_base(&self) -> Result<Tree> {
        (self.progress)(progress_step("reading the image"));
        let mut tree = Tree::new(self.options.limits);
        match &self.origin {
            Origin::Template(root) => tree.apply_disk(&root.base.path, &self.scratch())?,
            Origin::Image { layers, .. } => layers
                .iter()
                .try_for_each(|layer| layer.apply_to(&mut tree))?,
        }
        Ok(tree)
    }

    fn scratch(&self) -> PathBuf {
        self.home.layer_folder()
    }

    /// Calls `run` with disks on which steps can run. `staged` has the files of their mounts.
    pub(super) fn with_disks<E: From<spacelet_error::Error>>(
        &mut self,
        staged: Option<&Tree>,
        run: impl FnOnce(RootDiskInfo) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Origin::Template(root) = &self.origin
            && self.changes.is_empty()
            && staged.is_none()
        {
            return run(root.clone());
        }
        let base = self.base_disk()?;
        let key = Key::new(DISK_KIND).with(random_bytes::<16>()?);
        let top = self.pack_changes(&key, None, staged)?;
        let result = run(RootDiskInfo {
            base,
            top: Some(DiskInfo::in_entry(&top)),
        });
        let _ = self.home.cache().discard(&top);
        result
    }

    pub(super) fn finish(mut self, settings: &Settings) -> Result<RootDiskInfo> {
        let base = self.base_disk()?;
        let settings = settings.to_file();
        let key = self
            .disk_key()
            .with(&base.id)
            .with(&self.top_id)
            .with(&settings);
        let top = self.pack_changes(&key, Some(settings), None)?;
        Ok(RootDiskInfo {
            base,
            top: Some(DiskInfo::in_entry(&top)),
        })
    }

    fn disk_key(&self) -> Key {
        self.options
            .key(DISK_KIND)
            .with(DISK_REVISION.to_le_bytes())
    }

    /// The disk that every template with this source shares.
    fn base_disk(&self) -> Result<DiskInfo> {
        let id = match &self.origin {
            Origin::Template(root) => return Ok(root.base.clone()),
            Origin::Image { id, .. } => id,
        };
        let pack = |folder: &Path| -> Result<()> {
            Ok(self
                .read_base()?
                .pack(&folder.join(ROOT_DISK), self.progress)?)
        };
        let entry =
            self.home
                .cache()
                .get_or_build(&self.disk_key().with(id), self.progress, pack)?;
        Ok(DiskInfo::in_entry(&entry))
    }

    fn pack_changes(
        &mut self,
        key: &Key,
        settings: Option<Vec<u8>>,
        staged: Option<&Tree>,
    ) -> Result<Entry> {
        let progress = self.progress;
        self.home.cache().get_or_build(key, progress, |folder| {
            let tree = self.tree()?;
            let has_added_roots = add_missing_roots(tree)?;
            if let Some(settings) = settings {
                tree.write(Path::new(SETTINGS_FILE), settings)?;
            }
            let extra = staged.map(|staged| (staged, Path::new(STAGED_FOLDER)));
            tree.pack_changes(extra, &folder.join(ROOT_DISK), progress)?;
            // No layer has those roots, so a copy from this stage must not find them.
            if has_added_roots {
                self.tree = None;
                self.applied_count = 0;
            }
            Ok(())
        })
    }
}

/// Programs are sent to the system's bundle, even those that come with roots of their own. So an image
/// without one gets this machine's. Returns whether it did.
fn add_missing_roots(tree: &mut Tree) -> Result<bool> {
    let has_bundle = CA_BUNDLES
        .into_iter()
        .any(|path| tree.is_file(Path::new(path)));
    if !has_bundle {
        tree.write(Path::new(CA_BUNDLES[0]), spacelet_image::system_roots_pem())?;
    }
    Ok(!has_bundle)
}
