//! Finds what no template needs in order to start, and deletes it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use spacelet_error::{During, Error, Result};
use spacelet_image::cache::Stock;

use super::{BUILT_IN_TEMPLATES, Root, Templates};
use crate::home::Home;

pub(super) const BLANK_KIND: &str = "blank-disk";
pub(super) const SNAPSHOT_KIND: &str = "snapshot";
pub(crate) const STEP_KIND: &str = "step";
pub(crate) const DISK_KIND: &str = "disk";
/// What an import downloads.
const LAYER_KIND: &str = "layer";
/// Says what an entry was made for, since its key is only a hash.
const ORIGIN: &str = "origin";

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
        Ok(self.survey()?.into_iter().map(|(_, it)| it).collect())
    }

    /// Deletes what is [`unused`](Self::unused), and returns it. No sandbox is disturbed, but
    /// the next build finds no step cached. It fails while a template is being built.
    pub fn prune(&self) -> Result<Vec<Unused>> {
        let lock = open_lock(&self.home)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Error::invalid("a template", "is being built; prune afterwards")
            }
            TryLockError::Error(cause) => Error::io("lock the cache", cause),
        })?;
        let (stock, unused): (Vec<_>, _) = self.survey()?.into_iter().unzip();
        self.home.cache().evict(&stock)?;
        self.sweep_all().during("tidy the templates' folder")?;
        Ok(unused)
    }

    fn survey(&self) -> Result<Vec<(Stock, Unused)>> {
        let live = Vec::from_iter(self.root_ids()?.iter().map(|id| origin(id)));
        let mut recipes = BUILT_IN_TEMPLATES.map(|it| it.1).to_vec();
        recipes.push(&spacelet_guest_kernel::RECIPE);
        let judge = |stock: Stock| {
            let made_for = || fs::read_to_string(stock.path.join(ORIGIN)).unwrap_or_default();
            let is_outdated =
                || (recipes.iter()).any(|it| it.kind == stock.kind && !stock.is_for(&it.key()));
            let what = match &*stock.kind {
                LAYER_KIND => "an image's layer",
                STEP_KIND => "a step's result",
                DISK_KIND => "a build's disk",
                SNAPSHOT_KIND if !live.contains(&made_for()) => "an old warm snapshot",
                BLANK_KIND if made_for() != origin("") => "another release's empty disk",
                _ if is_outdated() => "another release's kernel or disk",
                _ => return None,
            };
            let (path, bytes) = (stock.path.clone(), own_bytes(&stock.path));
            Some((stock, Unused { what, path, bytes }))
        };
        let mut found = Vec::from_iter(self.home.cache().inventory().into_iter().filter_map(judge));
        found.sort_by(|one, other| one.0.path.cmp(&other.0.path));
        Ok(found)
    }
}

/// For as long as the file is open.
pub(crate) fn hold_off_pruning(home: &Home) -> Result<File> {
    let lock = open_lock(home)?;
    lock.lock_shared().during("lock the cache").map(|()| lock)
}

pub(super) fn note_origin(entry: &Path, root: Option<&Root>) -> Result<()> {
    let text = origin(root.map_or("", |it| &it.place.id));
    fs::write(entry.join(ORIGIN), text).during(format_args!("write in {entry:?}"))
}

fn origin(root_id: &str) -> String {
    format!("{} {root_id}", env!("EMBEDDED_DIGEST"))
}

fn open_lock(home: &Home) -> Result<File> {
    let folder = home.folder();
    let open = || -> io::Result<_> { fs::create_dir_all(folder).and_then(|()| File::open(folder)) };
    open().during(format_args!("open the state folder {folder:?}"))
}

fn own_bytes(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = files.filter_map(|it| it.metadata().ok());
    files
        .filter(|it| it.nlink() == 1)
        .map(|it| it.blocks() * 512)
        .sum()
}
