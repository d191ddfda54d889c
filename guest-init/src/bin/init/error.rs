//! Errors that name the operation that failed.

use std::{fmt, io};

use spacelet_guest_init::Reply;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    action: String,
    cause: io::Error,
}

impl Error {
    /// `action` completes "cannot ...".
    pub fn new(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        Self {
            action: action.to_string(),
            cause: cause.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {}: {}", self.action, self.cause)
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Reply::Failed {
            errno: error.cause.raw_os_error().unwrap_or(0),
            message: error.to_string(),
        }
    }
}

pub trait Context<T> {
    /// Names the failed operation, as [`Error::new`] does.
    fn context(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::new(action, cause))
    }
}
