//! The installed programs that every start of the emulated host needs.

use std::env;
use std::path::PathBuf;

use rustix::fs::{Access, access};

pub const QEMU: Program = Program {
    name: "qemu-system-x86_64",
    package: "qemu-system-x86",
};
pub const MKE2FS: Program = Program {
    name: "mke2fs",
    package: "e2fsprogs",
};

pub struct Program {
    name: &'static str,
    package: &'static str,
}

impl Program {
    /// Also looks in `sbin`, which Debian leaves out of an ordinary user's `PATH`.
    pub fn find(&self) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .chain(["/usr/bin", "/usr/sbin", "/sbin"].map(PathBuf::from))
            .map(|folder| folder.join(self.name))
            .find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
    }
}

/// The Debian packages to install before the emulated host can run, besides those that
/// [`RECIPE`](crate::RECIPE) needs.
pub fn missing_packages() -> Vec<&'static str> {
    [MKE2FS, QEMU]
        .into_iter()
        .filter(|program| program.find().is_none())
        .map(|program| program.package)
        .collect()
}
