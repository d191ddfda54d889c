//! The installed programs that every start of the emulated host needs.

use spacelet_image::cache::Tool;

pub const QEMU: Tool = Tool::program("qemu-system-x86_64", "qemu-system-x86");
pub const MKE2FS: Tool = Tool::program("mke2fs", "e2fsprogs");

/// The Debian packages to install before the emulated host can run, besides those that
/// [`RECIPE`](crate::RECIPE) needs.
pub fn missing_packages() -> Vec<&'static str> {
    [MKE2FS, QEMU]
        .into_iter()
        .filter(|program| !program.is_installed())
        .map(|program| program.package)
        .collect()
}
