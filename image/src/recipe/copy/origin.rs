//! Finds a copy's sources, in the context or in an image.

use std::path::{Component, Path, PathBuf};

use super::request::Copy;
use super::source::Source;
use crate::error::Error;
use crate::recipe::dialect::Dialect;
use crate::recipe::pattern::Pattern;
use crate::tree::{Entry, Listing, Tree};

/// Where files are copied from. Paths are relative to its root.
pub(super) trait Origin {
    /// How errors name it.
    fn describe(&self) -> String;
    /// The path that a source's text stands for, unless that is outside.
    fn relative(&self, text: &str) -> Option<PathBuf>;
    /// Whether something is here, even a broken link.
    fn exists(&self, path: &Path) -> bool;
    /// What a folder holds directly, in order. Anything else holds nothing.
    fn children(&mut self, folder: &Path) -> Result<Vec<PathBuf>, Error>;
    /// Lists what is at a path that exists, following links. A link that can't be followed is listed
    /// itself if `keeps_broken_link`. The inner error says why there is nothing to copy.
    fn list(
        &mut self,
        path: &Path,
        keeps_broken_link: bool,
    ) -> Result<Result<Listing, &'static str>, Error>;
}

/// The image of another stage, or of a registry.
pub(super) struct ImageOrigin<'a> {
    pub tree: &'a Tree,
    pub name: &'a str,
    /// Whether it is an archive of the files to copy. A link in it is then copied as a link.
    pub is_archive: bool,
}

impl Origin for ImageOrigin<'_> {
    fn describe(&self) -> String {
        if self.is_archive {
            "the files that were sent".into()
        } else {
            format!("{:?}", self.name)
        }
    }

    fn relative(&self, text: &str) -> Option<PathBuf> {
        without_dots(Path::new(text))
    }

    fn exists(&self, path: &Path) -> bool {
        self.tree.leaf(path).is_some() || self.tree.is_folder(path)
    }

    fn children(&mut self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        Ok(self.tree.children(folder))
    }

    fn list(
        &mut self,
        path: &Path,
        keeps_broken_link: bool,
    ) -> Result<Result<Listing, &'static str>, Error> {
        let itself = self
            .tree
            .leaf(path)
            .map(|leaf| Listing::of(Entry::Leaf(leaf.clone())));
        let listing = if self.is_archive {
            itself.or_else(|| self.tree.list(path))
        } else {
            self.tree
                .list(path)
                .or(itself.filter(|_| keeps_broken_link))
        };
        Ok(listing.ok_or("is a link that leads nowhere"))
    }
}

/// Resolves `.` and `..`, and drops a leading slash. `None` if the path leads above its start.
pub(super) fn without_dots(path: &Path) -> Option<PathBuf> {
    let mut relative = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => relative.push(name),
            Component::ParentDir if !relative.pop() => return None,
            _ => {}
        }
    }
    Some(relative)
}

impl Copy {
    /// Lists what one path or pattern names, in an order that depends only on names.
    pub(super) fn find(&self, origin: &mut dyn Origin, text: &str) -> Result<Vec<Source>, Error> {
        let error = |problem: &str| self.error(format!("{text:?} {problem}"));
        let place = origin.describe();
        let path = origin
            .relative(text)
            .ok_or_else(|| error(&format!("is outside {place}; move it there")))?;
        let exists = origin.exists(&path);
        let is_pattern = !exists && has_wildcard(&path);
        let mut found = Vec::new();
        if exists {
            found.push((path.clone(), origin.list(&path, false)?.map_err(error)?));
        } else if is_pattern && self.keeps_parents {
            found.extend(self.search(origin, &path)?);
        } else if is_pattern {
            for path in self.glob(origin, &path)? {
                found.extend(
                    origin
                        .list(&path, true)?
                        .ok()
                        .map(|listing| (path, listing)),
                );
            }
        }
        // Dockerfiles use a pattern for a file that may be absent.
        if found.is_empty() && !(is_pattern && self.dialect == Dialect::Docker) {
            return Err(error(&format!("is not in {place}")));
        }
        // With `--parents`, only the part of a path after `/./` is kept.
        let dropped = text
            .split_once("/./")
            .and_then(|(start, _)| origin.relative(start));
        let dropped_count = dropped.map_or(0, |start| start.iter().count());
        let source = |(path, listing): (PathBuf, Listing)| Source {
            name: if self.keeps_parents {
                path.iter().skip(dropped_count).collect()
            } else {
                path.file_name().unwrap_or_default().into()
            },
            listing,
            is_download: false,
        };
        Ok(found.into_iter().map(source).collect())
    }

    /// The paths that match a pattern, in which `**` is the same as `*`.
    fn glob(&self, origin: &mut dyn Origin, pattern: &Path) -> Result<Vec<PathBuf>, Error> {
        let mut found = vec![PathBuf::new()];
        for part in pattern {
            let mut text = part.to_string_lossy().into_owned();
            while text.contains("**") {
                text = text.replace("**", "*");
            }
            let pattern = Pattern::new(&text).map_err(|problem| self.error(problem))?;
            let is_match = |path: &PathBuf| {
                pattern
                    .matches_path_or_parent(&path.file_name().unwrap_or_default().to_string_lossy())
            };
            for folder in std::mem::take(&mut found) {
                found.extend(origin.children(&folder)?.into_iter().filter(is_match));
            }
        }
        Ok(found)
    }

    /// The folder before a pattern's first wildcard, with only what matches and the folders above that.
    fn search(
        &self,
        origin: &mut dyn Origin,
        pattern: &Path,
    ) -> Result<Option<(PathBuf, Listing)>, Error> {
        let folder: PathBuf = pattern
            .iter()
            .take_while(|part| !has_wildcard(part.as_ref()))
            .collect();
        let rest: PathBuf = pattern.iter().skip(folder.iter().count()).collect();
        let pattern =
            Pattern::new(&rest.to_string_lossy()).map_err(|problem| self.error(problem))?;
        if !origin.exists(&folder) {
            return Ok(None);
        }
        let Ok(mut listing) = origin.list(&folder, false)? else {
            return Ok(None);
        };
        listing.retain(|path| pattern.matches_path_or_parent(&path.to_string_lossy()));
        Ok((!listing.contents.is_empty()).then_some((folder, listing)))
    }
}

fn has_wildcard(path: &Path) -> bool {
    path.to_string_lossy().contains(['*', '?', '['])
}
