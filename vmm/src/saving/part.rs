//! A part is one immutable file of a saved sandbox: a blob named `ROLE-ID.part`.

use std::fs::File;

use spacelet_error::Result;
use spacelet_image::cache::Entry;
use spacelet_store::Blob;

use crate::util::random_bytes;

const SUFFIX: &str = ".part";
/// The roles of the files that come from a template.
const TEMPLATE_ROLES: [&str; 5] = ["root", "top", "blank", "base", "authority"];
const SANDBOX_ROLES: [&str; 3] = ["state", "memory", "disk"];

/// Whether `name` is a part's name. A store deletes no other files.
pub(super) fn is_part(name: &str) -> bool {
    is_from_template(name) || role(name).is_some_and(|role| SANDBOX_ROLES.contains(&role))
}

/// Whether the part `name` may be a hard link to a template's file.
pub(super) fn is_from_template(name: &str) -> bool {
    role(name).is_some_and(|role| TEMPLATE_ROLES.contains(&role))
}

fn role(name: &str) -> Option<&str> {
    let (role, id) = name.strip_suffix(SUFFIX)?.split_once('-')?;
    id.bytes()
        .all(|byte| byte.is_ascii_hexdigit())
        .then_some(role)
}

/// The part for `file`, which is called `name` in a cache entry. It takes the entry's checksum, so
/// a save doesn't read the file.
pub(crate) fn cached(role: &str, entry: &Entry, name: &str, file: File) -> Blob {
    durable(role, entry.id(), file, entry.checksum(name))
}

/// The part for a template's file, from the build with this `id`. A store links to it.
pub(crate) fn durable(role: &str, id: &str, file: File, checksum: Option<u32>) -> Blob {
    Blob::durable(format!("{role}-{id}{SUFFIX}"), file, checksum)
}

/// The part for an unnamed file that was just written. A store copies it.
pub(crate) fn temporary(role: &str, file: File) -> Result<Blob> {
    let id = u128::from_ne_bytes(random_bytes()?);
    Ok(Blob::temporary(format!("{role}-{id:032x}{SUFFIX}"), file))
}
