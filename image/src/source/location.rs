//! Telling a path from a reference to a registry.

use std::path::{Path, PathBuf};

use super::reference;
use crate::error::Error;
use crate::problem::image_error;

const PATH_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const LAYOUT_FILES: [&str; 2] = ["oci-layout", "manifest.json"];
const ARCHIVE_SUFFIXES: [&str; 9] = [
    ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst", ".tar.xz", ".txz", ".tar.bz2", ".oci",
];

/// An image, as a user names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A reference such as `python:3.12` or `registry.example.com/team/app@sha256:...`.
    Registry(String),
    /// An OCI layout, a `docker save` archive or a root tarball, told apart by content.
    Path {
        /// A folder, or a tar that is plain or compressed with gzip or zstd.
        path: PathBuf,
        /// Which image to take, if it holds several.
        tag: Option<String>,
    },
    /// A tarball that is taken for a root, whatever files it holds.
    RootArchive(PathBuf),
}

impl Source {
    /// The registry that `text` names, if it is a reference.
    pub fn registry_of(text: &str) -> Option<String> {
        let reference = reference::parse(text.trim_start_matches("docker://")).ok()?;
        Some(reference.resolve_registry().into())
    }

    /// Reads `docker://REFERENCE`, `oci:PATH[:TAG]`, `oci-archive:PATH[:TAG]`,
    /// `docker-archive:PATH[:TAG]`, `root-archive:PATH`, the path of a file or a layout, or else a reference.
    ///
    /// Text that looks like a path, but names nothing, is an error.
    pub fn parse(text: &str, relative_to: &Path) -> Result<Self, Error> {
        let existing = |path: &str, tag: Option<&str>| {
            if path.is_empty() || !relative_to.join(path).exists() {
                return None;
            }
            Some(Self::Path {
                path: relative_to.join(path),
                tag: tag.filter(|tag| !tag.is_empty()).map(str::to_owned),
            })
        };
        let in_registry = |text: &str| reference::parse(text).map(|_| Self::Registry(text.into()));
        let missing = || image_error(text, "there is no such file or folder");

        if let Some(text) = text.strip_prefix("docker://") {
            return in_registry(text);
        }
        if let Some(path) = text.strip_prefix("root-archive:") {
            let path = relative_to.join(path);
            return path
                .is_file()
                .then_some(Self::RootArchive(path))
                .ok_or_else(missing);
        }
        if let Some(rest) = PATH_PREFIXES
            .iter()
            .find_map(|prefix| text.strip_prefix(prefix))
        {
            // Both the path and the tag may hold colons.
            let tagged = |(at, _)| existing(&rest[..at], Some(&rest[at + 1..]));
            return existing(rest, None)
                .or_else(|| rest.rmatch_indices(':').find_map(tagged))
                .ok_or_else(missing);
        }
        let is_archive = |name: &str| ARCHIVE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        if text.starts_with(['.', '/', '~'])
            || text.ends_with('/')
            || text.split(':').any(is_archive)
        {
            return existing(text, None).ok_or_else(missing);
        }
        // A project may well have a folder named after its image, such as nginx.
        let path = relative_to.join(text);
        let is_image = !path.is_dir() || LAYOUT_FILES.iter().any(|name| path.join(name).exists());
        if is_image && let Some(source) = existing(text, None) {
            return Ok(source);
        }
        in_registry(text)
    }
}
