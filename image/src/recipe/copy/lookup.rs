//! What a copy needs to know of the image.

use std::path::Path;

/// Looks up paths in the image as it is before a step. Paths are absolute, and links are followed
/// within the image.
pub trait Lookup {
    /// Whether there is a folder here.
    fn is_folder(&self, path: &Path) -> bool;
    /// Whether the last name itself is a symbolic link.
    fn is_link(&self, path: &Path) -> bool;
    /// The contents of the file here.
    fn read(&self, path: &Path) -> Option<Vec<u8>>;
}
