//! Finding what a build needs on the host.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// A program or file that a build needs, and the Debian package that has it.
#[derive(Clone, Copy, Debug)]
pub struct Tool {
    need: Need,
    /// Debian's name for the package.
    pub package: &'static str,
}

#[derive(Clone, Copy, Debug)]
enum Need {
    Program(&'static str),
    File(&'static str),
}

impl Tool {
    /// A program on `PATH` or in the system's `sbin` folders.
    pub const fn program(name: &'static str, package: &'static str) -> Self {
        let need = Need::Program(name);
        Self { need, package }
    }

    /// A file or folder at an absolute path.
    pub const fn file(path: &'static str, package: &'static str) -> Self {
        let need = Need::File(path);
        Self { need, package }
    }

    /// Whether this host has it.
    pub fn is_installed(&self) -> bool {
        match self.need {
            Need::Program(name) => find_program(name).is_some(),
            Need::File(path) => Path::new(path).exists(),
        }
    }
}

/// `PATH` and then the system's folders, since Debian leaves `sbin` out for ordinary users.
pub(crate) fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    if !path.is_empty() {
        path.push(":");
    }
    path.push("/usr/bin:/bin:/usr/sbin:/sbin");
    path
}

pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path())
        .map(|dir| dir.join(name))
        .find(|path| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        })
}
