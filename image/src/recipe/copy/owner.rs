//! The owner of copied files.

use std::path::Path;

use super::lookup::Lookup;

/// Owns files until a later step has made their user's account. No distribution assigns it.
pub(in crate::recipe) const PLACEHOLDER_ID: u32 = 65533;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::recipe) enum Owner {
    /// Each file keeps the owner that it has in its image or archive. Other files are root's.
    Unchanged,
    /// The account `user` if the image has it, else root.
    Default,
    /// `USER` or `USER:GROUP`, by name or number.
    Named(String),
    /// As `Named`, but [`PLACEHOLDER_ID`] while the image lacks the account.
    Deferred(String),
}

impl Owner {
    /// The user's and the group's numbers.
    pub(super) fn resolve(&self, image: &dyn Lookup) -> Result<(u32, u32), String> {
        let account = |name| {
            Some((
                look_up_id(image, "/etc/passwd", name, 2)?,
                look_up_id(image, "/etc/passwd", name, 3)?,
            ))
        };
        let name = match self {
            Self::Unchanged => return Ok((0, 0)),
            Self::Default => return Ok(account("user").unwrap_or((0, 0))),
            Self::Named(name) => name.as_str(),
            Self::Deferred(name) => {
                let ids = Self::Named(name.clone()).resolve(image);
                return Ok(ids.unwrap_or((PLACEHOLDER_ID, PLACEHOLDER_ID)));
            }
        };
        let missing = |kind: &str, name: &str| {
            format!(
                "the image has no {kind} {name:?} at this step; add it earlier, or give its number"
            )
        };
        let (user, group) = name.split_once(':').unzip();
        let user = user.unwrap_or(name);
        let (uid, gid) = literal_id(user)
            .map(|id| (id, id))
            .or_else(|| account(user))
            .ok_or_else(|| missing("user", user))?;
        let Some(group) = group else {
            return Ok((uid, gid));
        };
        let gid = literal_id(group).or_else(|| look_up_id(image, "/etc/group", group, 2));
        Ok((uid, gid.ok_or_else(|| missing("group", group))?))
    }
}

/// An id that needs no lookup: a number, or `root`.
fn literal_id(name: &str) -> Option<u32> {
    if name == "root" {
        return Some(0);
    }
    name.parse().ok().filter(|&id| id != u32::MAX)
}

/// The number in column `index` of the line for `name`, in a file such as `/etc/passwd`.
fn look_up_id(image: &dyn Lookup, file: &str, name: &str, index: usize) -> Option<u32> {
    let bytes = image.read(Path::new(file))?;
    let text = String::from_utf8_lossy(&bytes);
    let line = text
        .lines()
        .find(|line| line.split(':').next() == Some(name))?;
    line.split(':').nth(index)?.trim().parse().ok()
}
