//! The summary of an upload or a download.

use std::path::{Path, PathBuf};

const MAX_SKIPPED_NAMES: usize = 100;

/// What an upload or a download copied.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// The number of files.
    pub files: u64,
    /// Their total size.
    pub bytes: u64,
    /// The first hundred entries that were left out, such as links.
    pub skipped: Vec<PathBuf>,
}

impl Transfer {
    pub(super) fn skip(&mut self, path: &Path) {
        let in_skipped_folder = self
            .skipped
            .last()
            .is_some_and(|last| path.starts_with(last));
        if !in_skipped_folder && self.skipped.len() < MAX_SKIPPED_NAMES {
            self.skipped.push(path.to_owned());
        }
    }
}
