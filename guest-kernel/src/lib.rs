//! The guest kernel: Linux 6.12, configured for Spacelet's machine and built from source.
//!
//! The source is Debian's `linux-source-6.12` where apt offers it, and elsewhere a pinned,
//! checksummed release from kernel.org.

use spacelet_image::cache::{Recipe, Tool};

/// The name of the kernel, a stripped ELF file, in the entry that [`RECIPE`] builds.
///
/// Beside it are `config`, with every option's final value, and `source`, which names the release.
pub const IMAGE: &str = "vmlinux";

const CONFIG: &str = include_str!("../config");

/// Builds the kernel. It needs no root, and about a quarter of an hour of one core.
pub const RECIPE: Recipe = Recipe {
    kind: "kernel",
    title: "the guest kernel",
    files: &[
        ("build.sh", include_str!("../build.sh")),
        ("config", CONFIG),
        ("free_pages.c", include_str!("../free_pages.c")),
        ("gather_pages.c", include_str!("../gather_pages.c")),
        ("spacelet.h", include_str!("../spacelet.h")),
    ],
    tools: &[
        Tool::program("bc", "bc"),
        Tool::program("bison", "bison"),
        Tool::program("curl", "curl"),
        Tool::program("flex", "flex"),
        Tool::program("gcc", "gcc"),
        Tool::program("make", "make"),
        Tool::program("strip", "binutils"),
        Tool::program("xz", "xz-utils"),
        Tool::file("/usr/include/gelf.h", "libelf-dev"),
        Tool::file("/usr/include/stdio.h", "libc6-dev"),
    ],
};

#[cfg(test)]
mod tests {
    use super::CONFIG;

    fn options() -> impl Iterator<Item = (&'static str, &'static str)> {
        let is_option = |line: &&str| !line.is_empty() && !line.starts_with('#');
        CONFIG.lines().filter(is_option).map(|line| {
            let option = line.strip_prefix("CONFIG_").expect(line);
            option.split_once('=').expect(line)
        })
    }

    #[test]
    fn the_only_virtio_devices_are_block_and_vsock() {
        let is_virtio = |name: &str| name.contains("VIRTIO") || name.contains("VSOCK");
        let enabled: Vec<_> = options()
            .filter(|&(name, value)| is_virtio(name) && value != "n")
            .map(|(name, _)| name)
            .collect();
        let expected = [
            "VIRTIO_MENU",
            "VIRTIO_MMIO",
            "VIRTIO_MMIO_CMDLINE_DEVICES",
            "VIRTIO_BLK",
            "VSOCKETS",
            "VIRTIO_VSOCKETS",
        ];
        assert_eq!(enabled, expected);
    }

    #[test]
    fn no_option_is_set_twice() {
        let mut seen = std::collections::HashSet::new();
        for (name, _) in options() {
            assert!(seen.insert(name), "{name}");
        }
    }
}
