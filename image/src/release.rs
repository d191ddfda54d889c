//! Where a release keeps its ready-made kernels, root disks and programs.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SYSTEM_FOLDERS: [&str; 2] = ["/usr/local/lib/spacelet", "/usr/lib/spacelet"];

/// The folders of shipped files that exist: the running program's own, then the system's.
pub fn shipped_folders() -> Vec<PathBuf> {
    // The kernel has followed any link to the program.
    let own = env::current_exe()
        .ok()
        .and_then(|program| folder_beside(&program));
    let system = SYSTEM_FOLDERS.map(PathBuf::from).into_iter();
    Vec::from_iter(
        own.into_iter()
            .chain(system.filter(|folder| folder.is_dir())),
    )
}

/// `../lib/spacelet`, if root or the program's owner owns it. For a program in `/tmp/folder`,
/// anyone could have put a kernel there.
fn folder_beside(program: &Path) -> Option<PathBuf> {
    let owners = [0, program.metadata().ok()?.uid()];
    let is_trusted = |path: &Path| {
        path.symlink_metadata()
            .is_ok_and(|found| owners.contains(&found.uid()))
    };
    let libraries = program.parent()?.parent()?.join("lib");
    let folder = libraries.join("spacelet");
    (is_trusted(&libraries) && is_trusted(&folder) && folder.is_dir()).then_some(folder)
}
