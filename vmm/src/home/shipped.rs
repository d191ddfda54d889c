//! Where a release keeps its ready-made kernels and root disk.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SYSTEM: [&str; 2] = ["/usr/local/lib/spacelet", "/usr/lib/spacelet"];

/// The running program's own, then the system's, as far as they exist.
pub(super) fn installed() -> Vec<PathBuf> {
    // The kernel has followed any link to the program.
    let own = env::current_exe().ok().and_then(|it| beside(&it));
    let system = SYSTEM.map(PathBuf::from).into_iter();
    Vec::from_iter(own.into_iter().chain(system.filter(|it| it.is_dir())))
}

/// `../lib/spacelet`, if it is root's or the program's owner's. For a program in `/tmp/folder`,
/// anyone could have put a kernel there.
fn beside(program: &Path) -> Option<PathBuf> {
    let owners = [0, program.metadata().ok()?.uid()];
    let is_trusted =
        |path: &Path| (path.symlink_metadata()).is_ok_and(|found| owners.contains(&found.uid()));
    let libraries = program.parent()?.parent()?.join("lib");
    let folder = libraries.join("spacelet");
    (is_trusted(&libraries) && is_trusted(&folder) && folder.is_dir()).then_some(folder)
}
