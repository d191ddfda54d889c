//! One immutable file of a machine, with the name that it has in every store.

use std::fs::File;

use crate::error::Result;
use crate::sandbox::random_bytes;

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
}

impl Part {
    /// A file of the cache entry `id`.
    pub(crate) fn cached(role: &str, id: &str, file: File) -> Self {
        Self::settled(format!("{role}-{id}{SUFFIX}"), file)
    }

    pub(super) fn settled(name: String, file: File) -> Self {
        Self {
            name,
            file,
            is_settled: true,
        }
    }

    /// A nameless file that was just written.
    pub(super) fn fresh(role: &str, file: File) -> Result<Self> {
        let id = u128::from_ne_bytes(random_bytes()?);
        Ok(Self {
            name: format!("{role}-{id:032x}{SUFFIX}"),
            file,
            is_settled: false,
        })
    }
}
