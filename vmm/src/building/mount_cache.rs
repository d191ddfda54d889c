//! The folders that `RUN --mount=type=cache` keeps from build to build. Each is a tar in the cache.

use std::fs::File;
use std::path::{Path, PathBuf};

use spacelet_error::{During, Result};
use spacelet_image::cache::{Cache, Key};
use spacelet_image::tree::{Limits, Tree};
use spacelet_protocol::control::STAGED_FOLDER;

use super::image::LAYER;
use crate::template::MOUNT_CACHE_KIND;

const WHAT: &str = "a step's cache folder";

/// Where the disk of steps has the mount called `name`.
pub(super) fn staged_path(name: &str) -> PathBuf {
    Path::new(STAGED_FOLDER).join(name)
}

/// Adds the folder to `tree`, and says whether there is one.
pub(super) fn load(cache: &Cache, name: &str, tree: &mut Tree) -> Result<bool> {
    let stored = cache
        .reuse(&key(name))
        .and_then(|entry| File::open(entry.path().join(LAYER)).ok());
    let exists = stored.is_some();
    if let Some(tar) = stored {
        tree.apply(tar, WHAT)?;
    }
    Ok(exists)
}

/// Stores the folder as `tree` has it.
pub(super) fn store(cache: &Cache, name: &str, tree: &Tree) -> Result<()> {
    cache.replace(&key(name), |folder| write(tree, name, folder))?;
    Ok(())
}

/// Applies the layer `changes` to the stored folder.
pub(super) fn update(cache: &Cache, name: &str, changes: File) -> Result<()> {
    cache.replace(&key(name), |folder| {
        let mut tree = Tree::new(Limits::default());
        load(cache, name, &mut tree)?;
        tree.apply(changes, WHAT)?;
        write(&tree, name, folder)
    })?;
    Ok(())
}

fn write(tree: &Tree, name: &str, folder: &Path) -> Result<()> {
    let tar = File::create(folder.join(LAYER)).during(format_args!("store {WHAT}"))?;
    Ok(tree.write_tar(&staged_path(name), tar)?)
}

fn key(name: &str) -> Key {
    Key::new(MOUNT_CACHE_KIND).with(name)
}
