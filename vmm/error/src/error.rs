//! The errors. Each displays as one line that names the cause.

use std::io;
use std::path::PathBuf;

use spacelet_store::DecodeError;

use crate::stop::StopReason;

/// A result whose error is an [`Error`](enum@Error).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This machine has no KVM that can run Linux.
    #[error("{why}; turn on hardware virtualization, or run under `spacelet with-kvm`")]
    #[non_exhaustive]
    KvmUnusable {
        /// What was found instead.
        why: String,
    },
    /// This user may not open `/dev/kvm`.
    #[error(
        "no permission to open /dev/kvm; run `sudo usermod -aG kvm \"$USER\"` and log in again"
    )]
    KvmDenied,
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io {
        /// The operation and its object.
        action: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A setting or an argument is not acceptable.
    #[error("{what} {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The setting or argument.
        what: String,
        /// What is wrong with it, and what is accepted.
        problem: String,
    },
    /// A snapshot can't be restored here.
    #[error("the snapshot {0}; take it again on this machine")]
    Snapshot(SnapshotProblem),
    /// The guest is no longer running.
    #[error("{reason}")]
    #[non_exhaustive]
    Stopped {
        /// Why it ended.
        reason: StopReason,
        /// The last of its console's output, with control characters escaped.
        console: String,
    },
    /// The host refuses a layer of a strict jail.
    #[error("the jail is strict, but this host would have it go without {}", gaps.join(", and without "))]
    #[non_exhaustive]
    JailIncomplete {
        /// Each layer, with the reason.
        gaps: Vec<String>,
    },
    /// No template has this name.
    #[error("there is no template named {name:?}; use one of: {}", known.join(", "))]
    #[non_exhaustive]
    UnknownTemplate {
        /// The name that was asked for.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },
    /// A user's template can't be opened.
    #[error("the template {name:?} {problem}; build it again")]
    #[non_exhaustive]
    Template {
        /// Its name.
        name: String,
        /// What is wrong with it.
        problem: SnapshotProblem,
    },
    /// A step of a recipe failed.
    #[error("the step {step:?} {problem}")]
    #[non_exhaustive]
    Step {
        /// The step.
        step: String,
        /// How it ended, the last of its output, and the connections that the policy denied.
        problem: String,
    },
    /// The store holds no sandbox of this name.
    #[error("there is no saved sandbox named {name:?}")]
    #[non_exhaustive]
    NotSaved {
        /// The name that was asked for.
        name: String,
    },
    /// A saved sandbox can't be continued here. Unless the problem is with its disks or its
    /// manifest, `Store::recover` still gives its files.
    #[error("the saved sandbox {name:?} {problem}{}", problem.recovery_hint())]
    #[non_exhaustive]
    Saved {
        /// Its name in the store.
        name: String,
        /// What is wrong with it.
        problem: SnapshotProblem,
    },
    /// Something that Spacelet builds for itself could not be built.
    #[error(transparent)]
    Build(Box<dyn std::error::Error + Send + Sync>),
    /// The guest could not do what was asked. The sandbox is still usable.
    #[error("in the sandbox: {message}")]
    #[non_exhaustive]
    Guest {
        /// The kind of failure, such as `StorageFull` or `NotFound`.
        kind: io::ErrorKind,
        /// The guest's message, with control characters escaped.
        message: String,
    },
    /// More bytes would come back from the sandbox than the caller allows.
    #[error("the sandbox's results are over the limit of {limit} bytes at {path:?}")]
    #[non_exhaustive]
    TooManyBytes {
        /// The file that did not fit.
        path: PathBuf,
        /// The limit.
        limit: u64,
    },
    /// More files and folders would come back from the sandbox than the caller allows.
    #[error(
        "the sandbox's results are over the limit of {limit} files and folders at {path:?}; have the code leave fewer"
    )]
    #[non_exhaustive]
    TooManyEntries {
        /// The entry that did not fit.
        path: PathBuf,
        /// The limit.
        limit: u64,
    },
}

/// What is wrong with a snapshot.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SnapshotProblem {
    /// Its state file was not written by Spacelet.
    #[error("is not one of Spacelet's")]
    Foreign,
    /// It has this format version, which this release doesn't know.
    #[error("has format version {0}, which only a later release reads")]
    Version(u32),
    /// This file of it is truncated or altered.
    #[error("is damaged: its {0} file is truncated or altered")]
    Damaged(String),
    /// The guest relies on this, which the CPU here lacks.
    #[error("comes from another kind of CPU: this one lacks {0}")]
    Cpu(String),
    /// It was saved after its guest had ended.
    #[error("holds a disk, but no memory")]
    OnlyDisk,
}

impl SnapshotProblem {
    fn recovery_hint(&self) -> &'static str {
        match self {
            Self::Cpu(_) | Self::OnlyDisk => "; its files can still be recovered",
            _ => "",
        }
    }
}

impl Error {
    /// Makes an [`Error::Invalid`].
    pub fn invalid(what: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid {
            what: what.into(),
            problem: problem.into(),
        }
    }

    /// Makes an [`Error::KvmUnusable`].
    pub fn kvm_unusable(why: impl Into<String>) -> Self {
        Self::KvmUnusable { why: why.into() }
    }

    /// Makes an [`Error::Io`].
    pub fn io(action: impl Into<String>, cause: io::Error) -> Self {
        Self::Io {
            action: action.into(),
            cause,
        }
    }

    /// Makes an [`Error::Stopped`].
    pub fn stopped(reason: StopReason, console: String) -> Self {
        Self::Stopped { reason, console }
    }

    /// Makes an [`Error::JailIncomplete`].
    pub fn jail_incomplete(gaps: Vec<String>) -> Self {
        Self::JailIncomplete { gaps }
    }

    /// Makes an [`Error::UnknownTemplate`].
    pub fn unknown_template(name: impl Into<String>, known: Vec<String>) -> Self {
        Self::UnknownTemplate {
            name: name.into(),
            known,
        }
    }

    /// Makes an [`Error::Template`].
    pub fn template(name: impl Into<String>, problem: SnapshotProblem) -> Self {
        Self::Template {
            name: name.into(),
            problem,
        }
    }

    /// Makes an [`Error::Step`].
    pub fn step(step: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Step {
            step: step.into(),
            problem: problem.into(),
        }
    }

    /// Makes an [`Error::NotSaved`].
    pub fn not_saved(name: impl Into<String>) -> Self {
        Self::NotSaved { name: name.into() }
    }

    /// Makes an [`Error::Saved`].
    pub fn saved(name: impl Into<String>, problem: SnapshotProblem) -> Self {
        Self::Saved {
            name: name.into(),
            problem,
        }
    }

    /// Makes an [`Error::Guest`].
    pub fn guest(kind: io::ErrorKind, message: impl Into<String>) -> Self {
        Self::Guest {
            kind,
            message: message.into(),
        }
    }

    /// Makes an [`Error::TooManyBytes`].
    pub fn too_many_bytes(path: PathBuf, limit: u64) -> Self {
        Self::TooManyBytes { path, limit }
    }

    /// Makes an [`Error::TooManyEntries`].
    pub fn too_many_entries(path: PathBuf, limit: u64) -> Self {
        Self::TooManyEntries { path, limit }
    }
}

impl From<SnapshotProblem> for Error {
    fn from(problem: SnapshotProblem) -> Self {
        Self::Snapshot(problem)
    }
}

impl From<DecodeError> for SnapshotProblem {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::Foreign => Self::Foreign,
            DecodeError::Version(version) => Self::Version(version),
            DecodeError::Damaged(file) => Self::Damaged(file.into()),
        }
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::Snapshot(error.into())
    }
}

/// Names the operation that a system error came from.
pub trait During<T> {
    /// `action` completes "cannot …".
    fn during(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::io(action.to_string(), cause.into()))
    }
}
