//! Reads files that the user named, with errors that say what to check.

use std::io;
use std::path::Path;

use spacelet_vmm::proxy::{Policy, PolicyError, PolicyInputs};

use crate::{Code, Problem, Result};

/// The problem to report when a file that the user named can't be read.
pub fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let advice = match error.kind() {
        io::ErrorKind::PermissionDenied => "its permissions",
        _ => "the path",
    };
    Code::Invalid.because(format!("cannot read {path:?}: {error}; check {advice}"))
}

/// Reads a policy file. A failure names the file and the line.
pub fn load_policy(path: &Path, inputs: &mut PolicyInputs) -> Result<Policy> {
    inputs.load(path).map_err(|error| match error {
        PolicyError::Read { cause, .. } if cause.raw_os_error().is_some() => {
            unreadable(path, &cause)
        }
        PolicyError::Read { .. } => Code::Invalid.because(error),
        _ => Code::Invalid.because(format!("{path:?}, {error}")),
    })
}
