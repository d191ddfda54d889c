//! One immutable file of a machine, with the name that it has in every store.

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use spacelet_error::Result;
use spacelet_image::cache::Entry;
use spacelet_store::checksum;

use crate::util::random_bytes;

const SUFFIX: &str = ".part";
/// The roles of the files that come from the cache.
pub(super) const TEMPLATE_ROLES: [&str; 4] = ["root", "blank", "base", "authority"];
const OWN_ROLES: [&str; 3] = ["state", "memory", "disk"];

/// `None` unless it is a part's name, and so ours to delete.
pub(super) fn role(name: &str) -> Option<&str> {
    let (role, id) = name.strip_suffix(SUFFIX)?.split_once('-')?;
    let is_known = TEMPLATE_ROLES.contains(&role) || OWN_ROLES.contains(&role);
    (is_known && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(role)
}

#[derive(Debug)]
pub(crate) struct Part {
    /// Equal names mean equal contents.
    pub(super) name: String,
    pub(super) file: File,
    /// Whether it is on disk for good, and no worker can write to it. Others must be copied.
    pub(super) is_settled: bool,
    /// A fork has no need of it.
    checksum: OnceLock<u32>,
}

impl Part {
    /// The file that has `name` in `entry`.
    pub(crate) fn cached(role: &str, entry: &Entry, name: &str, file: File) -> Self {
        Self::lasting(role, entry.id(), file, entry.checksum(name))
    }

    /// A template's file, from the build that has `id`.
    pub(crate) fn lasting(role: &str, id: &str, file: File, checksum: Option<u32>) -> Self {
        Self::settled(format!("{role}-{id}{SUFFIX}"), file, checksum)
    }

    pub(super) fn settled(name: String, file: File, checksum: Option<u32>) -> Self {
        Self {
            name,
            file,
            is_settled: true,
            checksum: checksum.map_or_else(OnceLock::new, OnceLock::from),
        }
    }

    pub(super) fn checksum(&self) -> io::Result<u32> {
        match self.checksum.get() {
            Some(&known) => Ok(known),
            None => checksum::compute(&self.file).map(|it| *self.checksum.get_or_init(|| it)),
        }
    }

    /// A nameless file that was just written.
    pub(crate) fn fresh(role: &str, file: File) -> Result<Self> {
        let id = u128::from_ne_bytes(random_bytes()?);
        Ok(Self {
            name: format!("{role}-{id:032x}{SUFFIX}"),
            file,
            is_settled: false,
            checksum: OnceLock::new(),
        })
    }
}
