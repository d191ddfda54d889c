//! One of the things that a copy takes.

use std::path::PathBuf;

use crate::tree::{Content, Leaf, Listing, Metadata};

/// A file, folder or link that a step names.
pub(super) struct Source {
    /// Its name before any link was followed, with the parents that are to be kept.
    pub name: PathBuf,
    pub listing: Listing,
    pub is_download: bool,
}

impl Source {
    pub fn file(name: PathBuf, mode: u16, content: Content) -> Self {
        let metadata = Metadata::new(mode, (0, 0));
        Self {
            name,
            listing: Leaf { metadata, content }.into(),
            is_download: false,
        }
    }
}
