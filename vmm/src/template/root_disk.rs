//! A root disk, wherever it is kept.

use std::fs::File;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use spacelet_error::{During, Result};
use spacelet_image::ROOT_DISK;
use spacelet_image::cache::{Entry, Recipe};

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

/// A root disk's location and identity, by which another process can open it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RootDiskInfo {
    pub(crate) path: PathBuf,
    /// Equal ids mean equal contents.
    pub(crate) id: String,
    pub(crate) checksum: Option<u32>,
}

/// An open root disk, which stays readable if its template is rebuilt or removed.
#[derive(Debug)]
pub(crate) struct RootDisk {
    pub(crate) info: RootDiskInfo,
    pub(crate) file: File,
}

impl RootDiskInfo {
    pub(crate) fn in_entry(entry: &Entry) -> Self {
        Self {
            path: entry.path().join(ROOT_DISK),
            id: entry.id().into(),
            checksum: entry.checksum(ROOT_DISK),
        }
    }

    pub(crate) fn open(self) -> Result<RootDisk> {
        let file = File::open(&self.path).during(format_args!("open {:?}", self.path))?;
        Ok(RootDisk { info: self, file })
    }
}
