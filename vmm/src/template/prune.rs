//! Finds what no template needs in order to start, and deletes it.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use spacelet_error::{During, Error, Result};
use spacelet_image::ROOT_DISK;
use spacelet_image::cache::StoredBuild;
use spacelet_store::{FileLock, LockMode};
use tracing::debug;

use super::{BUILT_IN_TEMPLATES, DISK_KIND, RootDisk, Templates};
use crate::home::Home;

pub(super) const BLANK_KIND: &str = "blank-disk";
pub(super) const SNAPSHOT_KIND: &str = "snapshot";
pub(crate) const STEP_KIND: &str = "step";
pub(crate) const MOUNT_CACHE_KIND: &str = "mount-cache";
/// What only saves a later build time, each with a description.
const BUILD_KINDS: [(&str, &str); 7] = [
    ("layer", "an image's layer"),
    ("config", "an image's configuration"),
    ("manifest", "an image's manifest"),
    ("download", "a downloaded file"),
    (STEP_KIND, "a step's result"),
    (MOUNT_CACHE_KIND, "a step's cache folder"),
    (DISK_KIND, "a build's disk"),
];
/// What was used this recently may be about to be opened, and so is never over a budget.
const MIN_AGE: Duration = Duration::from_secs(600);
/// A build reads a step's result only after the commands that follow it have run.
const MIN_AGE_DURING_A_BUILD: Duration = Duration::from_secs(3600);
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

/// How many bytes of the cache [`Templates::trim`] leaves.
#[derive(Debug, Clone, Copy)]
pub struct CacheBudget {
    /// For warm snapshots.
    pub snapshots: u64,
    /// For downloads, the results of steps, and disks that no template has.
    pub builds: u64,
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

    /// Deletes what was used least recently until the cache fits `budget`. All of it is made again
    /// when it is needed. The snapshots in the [folders](crate::Template::snapshot_folder) `in_use`
    /// stay, as does all that was used in the last ten minutes. While a template is being built, so
    /// does all that builds have used in the last hour.
    pub fn trim(&self, budget: CacheBudget, in_use: &[PathBuf]) -> Result<()> {
        let cache = self.home.cache();
        let (snapshots, mut builds): (Vec<_>, _) = cache
            .inventory()
            .into_iter()
            .partition(|entry| entry.kind == SNAPSHOT_KIND);
        cache.evict(&over_budget(snapshots, budget.snapshots, MIN_AGE, in_use))?;
        let is_building = lock_cache(&self.home, LockMode::TryExclusive).is_err();
        let min_age = if is_building {
            MIN_AGE_DURING_A_BUILD
        } else {
            MIN_AGE
        };
        builds.retain(|entry| build_description(entry).is_some());
        cache.evict(&over_budget(builds, budget.builds, min_age, &[]))?;
        Ok(())
    }

    fn find_unused(&self) -> Result<Vec<(StoredBuild, Unused)>> {
        let roots = self.roots()?;
        let live_origins: HashSet<_> = roots.iter().map(|root| source(root.id())).collect();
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
                // Later builds from the same source share this disk only if they find it here.
                DISK_KIND if roots.iter().any(|root| entry.path.ends_with(&root.base.id)) => {
                    return None;
                }
                SNAPSHOT_KIND if !live_origins.contains(&stored_origin()) => "an old warm snapshot",
                BLANK_KIND if stored_origin() != source("") => "another release's empty disk",
                _ if is_outdated() => "another release's kernel or disk",
                _ => build_description(&entry)?,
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

/// `None` unless only builds need the entry. A disk with a further link belongs to a template.
fn build_description(entry: &StoredBuild) -> Option<&'static str> {
    let (kind, what) = BUILD_KINDS
        .into_iter()
        .find(|(kind, _)| *kind == entry.kind)?;
    let is_linked = || {
        entry
            .path
            .join(ROOT_DISK)
            .metadata()
            .is_ok_and(|disk| disk.nlink() > 1)
    };
    (kind != DISK_KIND || !is_linked()).then_some(what)
}

/// The entries to delete, oldest first, for the rest to take at most `budget` bytes.
fn over_budget(
    mut entries: Vec<StoredBuild>,
    budget: u64,
    min_age: Duration,
    in_use: &[PathBuf],
) -> Vec<StoredBuild> {
    entries.sort_by_cached_key(StoredBuild::last_used);
    let mut total: u64 = entries
        .iter()
        .map(|entry| unshared_bytes(&entry.path))
        .sum();
    entries.retain(|entry| {
        let is_recent = entry
            .last_used()
            .is_some_and(|time| time.elapsed().unwrap_or_default() < min_age);
        let is_deleted = total > budget && !is_recent && !in_use.contains(&entry.path);
        if is_deleted {
            total = total.saturating_sub(unshared_bytes(&entry.path));
        }
        is_deleted
    });
    entries
}

/// Makes [`Templates::prune`] fail until the lock is dropped.
pub(crate) fn lock_against_pruning(home: &Home) -> Result<FileLock> {
    lock_cache(home, LockMode::Shared)
}

pub(super) fn write_origin(entry: &Path, root: Option<&RootDisk>) -> Result<()> {
    let text = source(root.map_or("", |root| root.info.id()));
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

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use spacelet_image::cache::Key;

    use super::*;

    #[test]
    fn trimming_deletes_the_least_recently_used_that_is_neither_open_nor_recent() {
        let home = tempfile::tempdir().unwrap();
        let templates = Templates::at(&home).unwrap();
        let add = |kind, minutes_ago: u64| {
            let fill =
                |folder: &Path| fs::write(folder.join("file"), vec![1; 1 << 20]).during("write");
            let key = Key::new(kind).with(minutes_ago.to_le_bytes());
            let entry = templates
                .home
                .cache()
                .get_or_build(&key, &|_| {}, fill)
                .unwrap();
            let manifest = fs::File::open(entry.path().join(".manifest")).unwrap();
            manifest
                .set_modified(SystemTime::now() - Duration::from_mins(minutes_ago))
                .unwrap();
            entry.path().to_owned()
        };
        let snapshots = [50, 40, 30, 20].map(|age| add(SNAPSHOT_KIND, age));
        let others = [add(STEP_KIND, 20), add(STEP_KIND, 1), add("kernel", 90)];
        let budget = CacheBudget {
            snapshots: 5 << 19,
            builds: 0,
        };
        templates.trim(budget, &snapshots[..1]).unwrap();
        assert_eq!(
            snapshots.map(|path| path.exists()),
            [true, false, false, true]
        );
        assert_eq!(others.map(|path| path.exists()), [false, true, true]);
    }
}
