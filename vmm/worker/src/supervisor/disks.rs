//! The disks that a zygote's guests share.

use std::fs::File;
use std::path::PathBuf;

/// The disks of every sandbox of a template.
#[derive(Debug)]
pub struct Disks {
    /// The read-only root disk.
    pub root: File,
    /// A read-only disk of changes to `root`.
    pub top: Option<File>,
    /// An empty file system, on which each sandbox has its own layer.
    pub blank: File,
    /// Where those layers are kept, as files with no name.
    pub layer_folder: PathBuf,
}
