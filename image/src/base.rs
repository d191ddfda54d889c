//! The built-in template `base`.

use crate::cache::{Recipe, Tool};

/// The name of the root disk, a squashfs, in the entry that [`BASE`] builds.
pub const ROOT_DISK: &str = "root.squashfs";

/// Debian 13 with Python, Node, bash, git and curl, and passwordless sudo for `user` (uid 1000).
///
/// The packages come from `$SPACELET_DEBIAN_MIRROR` if that is set, else from Debian's own mirror.
pub const BASE: Recipe = Recipe {
    kind: "base",
    title: "the base template's root disk",
    files: &[
        ("build.sh", include_str!("../base/build.sh")),
        ("customize.sh", include_str!("../base/customize.sh")),
    ],
    tools: &[
        Tool::program("mmdebstrap", "mmdebstrap"),
        Tool::program("sqfstar", "squashfs-tools"),
        Tool::program("unshare", "util-linux"),
        Tool::file(
            "/usr/share/keyrings/debian-archive-keyring.gpg",
            "debian-archive-keyring",
        ),
    ],
};
