//! Finds what no template needs in order to start, and deletes it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use spacelet_error::{During, Error, Result};
use spacelet_image::cache::StoredBuild;
use spacelet_store::{FileLock, LockMode};
use tracing::debug;

use super::{BUILT_IN_TEMPLATES, RootDisk, Templates};
use crate::home::Home;

pub(super) const BLANK_KIND: &str = "blank-disk";
pub(super) const SNAPSHOT_KIND: &str = "snapshot";
pub(crate) const STEP_KIND: &str = "step";
pub(crate) const DISK_KIND: &str = "disk";
/// The kind of the layers that an import downloads.
const LAYER_KIND: &str = "layer";
/// Names the release and the root disk that a cache entry was made for, since its key is only a
/// hash.
const ORIGIN_FILE: &str = "origin";

/// Something in the cache that no template needs in order to start.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unused {
    /// What it is, for people.
    pub what: &'static str,
    /// Its folder.
    pub path: PathBuf,
    /// What deleting it frees. Files that a template or a saved sandbox shares don't count.
    pub bytes: u64,
}

impl Templates {
    /// What [`prune`](Self::prune) would delete: downloaded layers, the results of steps, and the
    /// disks and snapshots of removed or rebuilt templates and of other releases.
    pub fn unused(&self) -> Result<Vec<Unused>> {
        Ok(self
            .find_unused()?
            .into_iter()
            .map(|(_, unused)| unused)
            .collect())
    }

    /// Deletes what is [`unused`](Self::unused), and returns it. No sandbox is disturbed, but
    /// the next build finds no step cached. It fails while a template is being built.
    pub fn prune(&self) -> Result<Vec<Unused>> {
        let _lock = lock_cache(&self.home, LockMode::TryExclusive)?;
        let (entries, unused): (Vec<_>, _) = self.find_unused()?.into_iter().unzip();
        debug!(entries = entries.len(), "pruning the cache");
        self.home.cache().evict(&entries)?;
        self.store
            .remove_leftovers()
            .during("tidy the templates' folder")?;
        Ok(unused)
    }

    fn find_unused(&self) -> Result<Vec<(StoredBuild, Unused)>> {
        let live_origins = Vec::from_iter(self.root_ids()?.iter().map(|id| source(id)));
        let mut recipes = BUILT_IN_TEMPLATES.map(|(_, recipe)| recipe).to_vec();
        recipes.push(&spacelet_guest_kernel::RECIPE);
        let classify = |entry: StoredBuild| {
            let stored_origin =
                || fs::read_to_string(entry.path.join(ORIGIN_FILE)).unwrap_or_default();
            let is_outdated = || {
                recipes
                    .iter()
                    .any(|recipe| recipe.kind == entry.kind && !entry.is_for(&recipe.key()))
            };
            let what = match &*entry.kind {
                LAYER_KIND => "an image's layer",
                STEP_KIND => "a step's result",
                DISK_KIND => "a build's disk",
                SNAPSHOT_KIND if !live_origins.contains(&stored_origin()) => "an old warm snapshot",
                BLANK_KIND if stored_origin() != source("") => "another release's empty disk",
                _ if is_outdated() => "another release's kernel or disk",
                _ => return None,
            };
            let unused = Unused {
                what,
                path: entry.path.clone(),
                bytes: unshared_bytes(&entry.path),
            };
            Some((entry, unused))
        };
        let mut found = Vec::from_iter(
            self.home
                .cache()
                .inventory()
                .into_iter()
                .filter_map(classify),
        );
        found.sort_by(|(left, _), (right, _)| left.path.cmp(&right.path));
        Ok(found)
    }
}

/// Makes [`Templates::prune`] fail until the lock is dropped.
pub(crate) fn lock_against_pruning(home: &Home) -> Result<FileLock> {
    lock_cache(home, LockMode::Shared)
}

pub(super) fn write_origin(entry: &Path, root: Option<&RootDisk>) -> Result<()> {
    let text = source(root.map_or("", |root| &root.info.id));
    fs::write(entry.join(ORIGIN_FILE), text).during(format_args!("write in {entry:?}"))
}

fn source(root_id: &str) -> String {
    format!("{} {root_id}", env!("EMBEDDED_DIGEST"))
}

/// Builds share this lock, and pruning takes it exclusively.
fn lock_cache(home: &Home, mode: LockMode) -> Result<FileLock> {
    let folder = home.folder();
    fs::create_dir_all(folder).during(format_args!("open the state folder {folder:?}"))?;
    FileLock::folder(folder, mode).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => Error::invalid("a template", "is being built; prune afterwards"),
        _ => Error::io("lock the cache", error),
    })
}

/// The disk space of the files in `folder` that have no other hard link.
fn unshared_bytes(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    files
        .filter_map(|file| file.metadata().ok())
        .filter(|metadata| metadata.nlink() == 1)
        .map(|metadata| metadata.blocks() * 512)
        .sum()
}
