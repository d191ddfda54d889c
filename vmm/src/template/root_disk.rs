//! A root disk, wherever it is kept.

use std::fs::File;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use spacelet_error::{During, Result};
use spacelet_image::ROOT_DISK;
use spacelet_image::cache::{Entry, Key, Progress, Recipe};
use spacelet_image::tree::{Limits, Tree};

use crate::home::Home;

/// The kind of the cache entries that hold a disk which a build has packed.
pub(crate) const DISK_KIND: &str = "disk";

/// The templates that Spacelet builds itself, each with the recipe for its root disk.
pub const BUILT_IN_TEMPLATES: [(&str, &Recipe); 3] = [
    ("base", &spacelet_image::BASE),
    ("data", &spacelet_image::DATA),
    ("dev", &spacelet_image::DEV),
];

/// The recipe for a built-in template's root disk.
pub fn built_in_recipe(name: &str) -> Option<&'static Recipe> {
    BUILT_IN_TEMPLATES
        .iter()
        .find(|(known, _)| *known == name)
        .map(|(_, recipe)| *recipe)
}

/// A squashfs file's location and identity, by which another process can open it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct DiskInfo {
    pub(crate) path: PathBuf,
    /// Equal ids mean equal contents.
    pub(crate) id: String,
    pub(crate) checksum: Option<u32>,
}

/// The disks that make up a root. Templates with one source share its `base`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RootDiskInfo {
    pub(crate) base: DiskInfo,
    /// The changes to `base`, which fit no other disk.
    pub(crate) top: Option<DiskInfo>,
}

/// An open root, which stays readable if its template is rebuilt or removed.
#[derive(Debug)]
pub(crate) struct RootDisk {
    pub(crate) info: RootDiskInfo,
    pub(crate) base: File,
    pub(crate) top: Option<File>,
}

impl DiskInfo {
    pub(crate) fn in_entry(entry: &Entry) -> Self {
        Self {
            path: entry.path().join(ROOT_DISK),
            id: entry.id().into(),
            checksum: entry.checksum(ROOT_DISK),
        }
    }

    pub(crate) fn open(&self) -> Result<File> {
        File::open(&self.path).during(format_args!("open {:?}", self.path))
    }
}

impl From<DiskInfo> for RootDiskInfo {
    fn from(base: DiskInfo) -> Self {
        Self { base, top: None }
    }
}

impl RootDiskInfo {
    /// Equal ids mean equal contents.
    pub(crate) fn id(&self) -> &str {
        &self.top.as_ref().unwrap_or(&self.base).id
    }

    pub(crate) fn disks(&self) -> impl Iterator<Item = &DiskInfo> {
        [&self.base].into_iter().chain(&self.top)
    }

    pub(crate) fn open(self) -> Result<RootDisk> {
        Ok(RootDisk {
            base: self.base.open()?,
            top: self.top.as_ref().map(DiskInfo::open).transpose()?,
            info: self,
        })
    }

    /// The path of one disk with all the root's files. If need be it is packed into the cache.
    pub(super) fn single_disk(&self, home: &Home, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        if self.top.is_none() {
            return Ok(self.base.path.clone());
        }
        let key = Key::new(DISK_KIND).with("merged").with(self.id());
        let entry = home.cache().get_or_build(&key, progress, |folder| {
            let mut tree = Tree::new(Limits::default());
            for disk in self.disks() {
                tree.apply_disk(&disk.path, &home.layer_folder())?;
            }
            tree.pack(&folder.join(ROOT_DISK), progress)
        })?;
        Ok(DiskInfo::in_entry(&entry).path)
    }
}
