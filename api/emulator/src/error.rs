//! Why the emulated host couldn't run a command.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use spacelet_image::cache::{self, describe_missing};

/// A failure of the emulated host itself, as opposed to the command's.
#[allow(missing_docs, reason = "each variant's message describes it")]
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the emulated host {}", describe_missing(.0))]
    MissingPackages(Vec<&'static str>),
    #[error(transparent)]
    Build(#[from] cache::Error),
    #[error(
        "the emulated host can share {limit} folders, not {count}; name a folder that holds several of them"
    )]
    TooManyFolders { count: usize, limit: usize },
    #[error("cannot {action}: {source}")]
    Io { action: String, source: io::Error },
    #[error("the jail is strict, but this host would have QEMU go without {}", .0.join(", and without "))]
    JailIncomplete(Vec<String>),
    #[error("the emulated host did not start within {} s", .0.as_secs())]
    BootTimeout(Duration),
    #[error("the emulated host stopped: {0}")]
    Died(String),
    #[error("this command only works as the emulated host's first process")]
    NotInside,
}

/// The exit status that a shell gives for a program that it can't start.
pub fn exec_error_status(error: &io::Error) -> u8 {
    match error.kind() {
        io::ErrorKind::NotFound => 127,
        _ => 126,
    }
}

pub trait Context<T> {
    /// `action` completes "cannot ...".
    fn context(self, action: impl Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T, Error> {
        self.map_err(|error| Error::Io {
            action: action.to_string(),
            source: error.into(),
        })
    }
}
