//! Errors that name the operation that failed.

use std::{fmt, io};

use spacelet_protocol::Failure;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    action: String,
    cause: io::Error,
    errno: i32,
}

impl Error {
    /// `action` completes "cannot ...".
    pub fn new(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        Self {
            action: action.to_string(),
            errno: cause.raw_os_error().unwrap_or(0),
            cause,
        }
    }

    /// Keeps the error number, and replaces the system's message for it with `reason`.
    pub fn because(mut self, reason: impl fmt::Display) -> Self {
        self.cause = io::Error::other(reason.to_string());
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {}: {}", self.action, self.cause)
    }
}

impl std::error::Error for Error {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            errno: error.errno,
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
