//! Whose the copied files are.

use std::path::Path;

use super::Lookup;

/// Owns files until a later step has made their user's account. No distribution gives it out.
pub(in crate::recipe) const STAND_IN: u32 = 65533;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::recipe) enum Owner {
    Root,
    /// The account `user` if the image has it, else root.
    Usual,
    /// `USER` or `USER:GROUP`, by name or number.
    Named(String),
    /// The same, or [`STAND_IN`] while the image lacks it.
    Awaited(String),
}

impl Owner {
    /// The user's and the group's numbers.
    pub(super) fn resolve(&self, image: &dyn Lookup) -> Result<(u32, u32), String> {
        let account = |name| {
            Some((
                field(image, "/etc/passwd", name, 2)?,
                field(image, "/etc/passwd", name, 3)?,
            ))
        };
        let name = match self {
            Self::Root => return Ok((0, 0)),
            Self::Usual => return Ok(account("user").unwrap_or((0, 0))),
            Self::Named(name) => name.as_str(),
            Self::Awaited(name) => {
                let ids = Self::Named(name.clone()).resolve(image);
                return Ok(ids.unwrap_or((STAND_IN, STAND_IN)));
            }
        };
        let missing = |kind: &str, name: &str| {
            format!(
                "the image has no {kind} {name:?} at this step; add it earlier, or give its number"
            )
        };
        let (user, group) = name.split_once(':').unzip();
        let user = user.unwrap_or(name);
        let ids = number(user).map(|id| (id, id)).or_else(|| account(user));
        let (uid, gid) = ids.ok_or_else(|| missing("user", user))?;
        let Some(group) = group else {
            return Ok((uid, gid));
        };
        let gid = number(group).or_else(|| field(image, "/etc/group", group, 2));
        Ok((uid, gid.ok_or_else(|| missing("group", group))?))
    }
}

/// An image needs no account for root.
fn number(name: &str) -> Option<u32> {
    let id = name.parse().ok().filter(|&id| id != u32::MAX);
    id.or((name == "root").then_some(0))
}

fn field(image: &dyn Lookup, file: &str, name: &str, index: usize) -> Option<u32> {
    let bytes = image.read(Path::new(file))?;
    let text = String::from_utf8_lossy(&bytes);
    let line = text
        .lines()
        .find(|line| line.split(':').next() == Some(name))?;
    line.split(':').nth(index)?.trim().parse().ok()
}
