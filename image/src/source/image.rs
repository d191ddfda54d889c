//! The result of an import.

use std::path::PathBuf;

use crate::commands::ImageCommands;

/// An image whose layers are in the cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// From the lowest to the highest.
    pub layers: Vec<Layer>,
    /// Its `ENV`, with each name once.
    pub env: Vec<(String, String)>,
    /// Its `USER`.
    pub user: Option<String>,
    /// Its `WORKDIR`.
    pub workdir: Option<String>,
    /// Its `ENTRYPOINT`, `CMD`, `SHELL` and `ONBUILD`.
    pub commands: ImageCommands,
    /// `sha256:...` of its configuration, which names its layers too, or of the root tarball.
    pub digest: String,
}

/// One layer of an [`Image`].
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// `sha256:...` of its content.
    pub digest: String,
    /// An uncompressed tar in the cache.
    pub path: PathBuf,
}
