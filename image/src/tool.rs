//! The programs and files that a build needs on the host.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use crate::error::Error;
use crate::release::shipped_folders;

/// A program or file that a build needs, and the Debian package that has it.
#[derive(Clone, Copy, Debug)]
pub struct Tool {
    requirement: Requirement,
    /// Debian's name for the package.
    pub package: &'static str,
}

#[derive(Clone, Copy, Debug)]
enum Requirement {
    Program(&'static str),
    File(&'static str),
}

impl Tool {
    /// A program on `PATH`, in the system's `sbin` folders, or among a release's shipped files.
    pub const fn program(name: &'static str, package: &'static str) -> Self {
        Self {
            requirement: Requirement::Program(name),
            package,
        }
    }

    /// A file or folder at an absolute path.
    pub const fn file(path: &'static str, package: &'static str) -> Self {
        Self {
            requirement: Requirement::File(path),
            package,
        }
    }

    /// Where this host has it.
    pub fn find(&self) -> Option<PathBuf> {
        match self.requirement {
            Requirement::Program(name) => find_program(name),
            Requirement::File(path) => Some(PathBuf::from(path)).filter(|path| path.exists()),
        }
    }

    /// Whether this host has it.
    pub fn is_installed(&self) -> bool {
        self.find().is_some()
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
    let shipped = shipped_folders()
        .into_iter()
        .map(|folder| folder.join("bin"));
    env::split_paths(&search_path())
        .chain(shipped)
        .map(|dir| dir.join(name))
        .find(|path| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        })
}

/// Finds the program `name` from the Debian package `package`, in order to build `title`.
pub(crate) fn require_program(
    name: &str,
    package: &'static str,
    title: &'static str,
) -> Result<PathBuf, Error> {
    find_program(name).ok_or_else(|| Error::MissingPackages {
        title,
        packages: vec![package],
    })
}

/// Says on one line how a program failed.
pub(crate) fn describe_failure(name: &str, status: ExitStatus, stderr: &[u8]) -> String {
    let stderr = String::from_utf8_lossy(stderr);
    let words: Vec<_> = stderr.split_whitespace().collect();
    format!("{name} ended with {status}: {}", words.join(" "))
}
