//! The crate's one error type.

use std::io;
use std::path::{Path, PathBuf};

use crate::install_hint::describe_missing;

/// Why something could not be built or stored.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operation on a file failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The error from the system.
        cause: io::Error,
    },
    /// Programs or files that a build needs are not installed.
    #[error("cannot build {title}: it {}", describe_missing(packages))]
    MissingPackages {
        /// What was to be built.
        title: &'static str,
        /// The Debian packages that have them. The message has this host's names for those.
        packages: Vec<&'static str>,
    },
    /// Files that came with a release don't match their checksums.
    #[error("{title} is damaged in {}; install Spacelet again", path.display())]
    DamagedRelease {
        /// What they hold.
        title: &'static str,
        /// Their folder.
        path: PathBuf,
    },
    /// A recipe's script failed.
    #[error("cannot build {title}: {reason} (the full log is {})", log.display())]
    Build {
        /// What was being built.
        title: &'static str,
        /// The line of the log that best explains the failure.
        reason: String,
        /// The script's whole output.
        log: PathBuf,
    },
    /// A template's recipe, or a file that it names, is invalid.
    #[error("{place}: {problem}")]
    Recipe {
        /// Where, such as `Dockerfile, line 7`.
        place: String,
        /// What is wrong, in one line.
        problem: String,
    },
    /// An image cannot be fetched, is damaged, or is past a limit.
    #[error("cannot use {what}: {problem}")]
    Image {
        /// The image, or the part of it.
        what: String,
        /// What is wrong, on one line.
        problem: String,
    },
    /// A scratch disk of this size cannot be made.
    #[error("a disk of {size} bytes is out of range; choose between 16 MiB and 1 TiB")]
    DiskSize {
        /// The size that was asked for.
        size: u64,
    },
    /// `mke2fs` failed.
    #[error("cannot format {}: {reason}", path.display())]
    Format {
        /// The disk's file.
        path: PathBuf,
        /// What `mke2fs` said.
        reason: String,
    },
}

/// Names the operation and the file behind an I/O error.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io {
            action,
            path: path.to_owned(),
            cause,
        })
    }
}
