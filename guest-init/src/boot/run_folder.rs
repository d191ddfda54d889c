//! `/run`, which is in memory but starts with what the image has there.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

pub const PATH: &str = "/run";

/// Fills `/run` from `image_folder`, the image's own `/run`, which the tmpfs now hides.
pub fn fill_from(image_folder: &File) -> io::Result<()> {
    let source = format!("/proc/self/fd/{}", image_folder.as_raw_fd());
    copy_children(source.as_ref(), PATH.as_ref())
}

fn copy_children(from: &Path, to: &Path) -> io::Result<()> {
    for child in fs::read_dir(from)? {
        let child = child?;
        let source = child.path();
        let target = to.join(child.file_name());
        let metadata = child.metadata()?;
        if metadata.is_dir() {
            fs::create_dir(&target)?;
            copy_children(&source, &target)?;
        } else if metadata.is_symlink() {
            symlink(fs::read_link(&source)?, &target)?;
        } else if metadata.is_file() {
            fs::copy(&source, &target)?;
        } else {
            continue;
        }
        lchown(&target, Some(metadata.uid()), Some(metadata.gid()))?;
        if !metadata.is_symlink() {
            fs::set_permissions(&target, metadata.permissions())?;
        }
    }
    Ok(())
}
