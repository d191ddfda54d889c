//! What a copy needs to know of the image.

use std::path::Path;

use crate::tree::Tree;

/// Looks up paths in the image as it is before a step. Paths are absolute, and links are followed
/// within the image.
pub trait Lookup {
    /// Whether there is a folder here.
    fn is_folder(&self, path: &Path) -> bool;
    /// Whether there is a regular file here.
    fn is_file(&self, path: &Path) -> bool;
    /// Whether the last name itself is a symbolic link.
    fn is_link(&self, path: &Path) -> bool;
    /// The contents of the file here.
    fn read(&self, path: &Path) -> Option<Vec<u8>>;
}

impl Lookup for Tree {
    fn is_folder(&self, path: &Path) -> bool {
        self.is_folder(path)
    }

    fn is_file(&self, path: &Path) -> bool {
        self.is_file(path)
    }

    fn is_link(&self, path: &Path) -> bool {
        self.is_link(path)
    }

    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        self.read(path)
    }
}
