//! Why a benchmark has no figures.

use std::fmt::Display;
use std::io;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a benchmark has no figures.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A sandbox failed.
    #[error(transparent)]
    Sandbox(#[from] spacelet_vmm::Error),
    /// A guest ran, but not to the right result.
    #[error("{what} gave {got}, not {expected:?}")]
    WrongResult {
        /// The program or transfer.
        what: String,
        /// The actual result, escaped.
        got: String,
        /// The expected result.
        expected: String,
    },
    /// A soak found that sandboxes leave something behind.
    #[error("the count of {measure} rose from {from} to {to} within {cycles} cycles")]
    Leak {
        /// What was counted.
        measure: &'static str,
        /// The count after the first round.
        from: u64,
        /// The count now.
        to: u64,
        /// How many cycles were done.
        cycles: u32,
    },
    /// The user named a program that is not among the everyday ones.
    #[error("there is no everyday program {0:?}; give a file's name, such as primes.py")]
    UnknownProgram(String),
    /// Firecracker failed.
    #[error("Firecracker {0}")]
    Firecracker(String),
    /// The server that was started for the benchmark failed.
    #[error("`spacelet serve` {0}")]
    Server(String),
    /// The host refused something.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was tried.
        action: String,
        /// The system's error.
        cause: io::Error,
    },
}

pub(crate) trait During<T> {
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Io {
            action: action.to_string(),
            cause: cause.into(),
        })
    }
}

/// Fails unless `got` is exactly what was expected of `what`.
pub(crate) fn check(what: impl Display, got: &[u8], expected: &str) -> Result<()> {
    if got == expected.as_bytes() {
        return Ok(());
    }
    Err(Error::WrongResult {
        what: what.to_string(),
        got: format!("{:?}", String::from_utf8_lossy(&got[..got.len().min(500)])),
        expected: expected.into(),
    })
}
