//! The server's error type, and the wording of errors that several modules report.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::ErrorKind;
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use spacelet_store::RecordStoreError;
use spacelet_vmm::proxy::PolicyError;
use spacelet_vmm::{Error, StopReason};
use utoipa::ToSchema;

/// A long error text, which may quote a request, keeps this much of its start and of its end.
const KEPT_BYTES: usize = 1024;
const KEPT_BYTES_PER_WORD: usize = 128;

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// The kind of a problem. Later releases may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ProblemCode)]
pub enum Code {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Conflict,
    /// The sandbox must be resumed first.
    Paused,
    /// The sandbox's guest has ended.
    Lost,
    TooLarge,
    /// The sandbox's own disk is full, or a volume has no room to grow.
    DiskFull,
    /// A limit of the server or of the key is reached, for now.
    Busy,
    /// Nothing answers on that port of the guest.
    PortClosed,
    /// The server is starting or stopping, or can't reach the rest of its cluster.
    Unavailable,
    Internal,
}

/// Why a request failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub code: Code,
    /// One line, with the cause.
    pub detail: String,
}

impl Code {
    pub fn because(self, detail: impl Display) -> Problem {
        Problem {
            code: self,
            detail: shorten(&detail.to_string()).into(),
        }
    }
}

impl Problem {
    pub(crate) fn server_stopping() -> Self {
        Code::Unavailable.because("the server is stopping")
    }

    pub(crate) fn cannot_store_build(error: std::io::Error) -> Self {
        Code::Internal.because(format!("cannot store the build's files: {error}"))
    }

    /// Says why a sandbox is lost, and tells the client how to get it back.
    pub(crate) fn sandbox_lost(
        id: &str,
        reason: &str,
        has_final_disk: bool,
        saved_at: Option<Timestamp>,
    ) -> Self {
        let mut detail = format!("the sandbox {id} is lost: {reason}");
        let mut options = Vec::new();
        if has_final_disk {
            options.push("\"recover\": true to boot on its disk".into());
        }
        if let Some(time) = saved_at {
            options.push(format!(
                "\"rollback\": true to go back to its save of {time:.0}"
            ));
        }
        if !options.is_empty() {
            detail += &format!(
                "; POST /v1/sandboxes/{id}/resume with {}",
                options.join(", or with ")
            );
        }
        Code::Lost.because(detail)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Invalid { .. } | Error::Step { .. } => Code::Invalid,
            Error::UnknownTemplate { .. } | Error::NotSaved { .. } => Code::NotFound,
            Error::Stopped {
                reason: StopReason::Paused,
                ..
            } => Code::Paused,
            // The server kills a sandbox only to remove it, or to roll it back.
            Error::Stopped {
                reason: StopReason::Killed,
                ..
            } => return Code::NotFound.because("the sandbox was removed or rolled back meanwhile"),
            Error::Stopped { .. } => Code::Lost,
            Error::Saved { .. } => Code::Conflict,
            Error::TooManyBytes { .. } | Error::TooManyEntries { .. } => Code::TooLarge,
            Error::Guest { kind, .. } => match kind {
                ErrorKind::NotFound => Code::NotFound,
                ErrorKind::PermissionDenied => Code::Forbidden,
                ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => Code::Conflict,
                ErrorKind::StorageFull => Code::DiskFull,
                ErrorKind::ConnectionRefused => Code::PortClosed,
                _ => Code::Invalid,
            },
            _ => Code::Internal,
        };
        code.because(error)
    }
}

impl From<PolicyError> for Problem {
    fn from(error: PolicyError) -> Self {
        Code::Invalid.because(error)
    }
}

impl From<RecordStoreError> for Problem {
    fn from(error: RecordStoreError) -> Self {
        Code::Internal.because(error)
    }
}

impl From<spacelet_cluster::Error> for Problem {
    fn from(error: spacelet_cluster::Error) -> Self {
        use spacelet_cluster::Error::*;
        let code = match &error {
            Invalid(_) => Code::Invalid,
            Database(_) | Timeout | Bucket(_) | Fenced | Collected(_) => Code::Unavailable,
            TooManySandboxes(_) | TooManyRunning(_) => Code::Busy,
            Damaged(_) | Io(_) => Code::Internal,
        };
        code.because(error)
    }
}

impl From<tokio::task::JoinError> for Problem {
    fn from(error: tokio::task::JoinError) -> Self {
        Code::Internal.because(error)
    }
}

/// Returns a request's number if it is in `range`. `what` names the number in the error.
pub fn check_range<T: PartialOrd + Display>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    if !range.contains(&value) {
        return Err(Code::Invalid.because(format!(
            "{what} must be from {} to {}",
            range.start(),
            range.end()
        )));
    }
    Ok(value)
}

/// Leaves out the middle of a long text. An error names its cause at one end or the other.
pub fn shorten(text: &str) -> Cow<'_, str> {
    if let Cow::Borrowed(whole) = cut_middle(text, KEPT_BYTES) {
        return whole.into();
    }
    // Long words are shortened first, since the cause may be between two of them.
    let words = text.split_inclusive(' ');
    let text = String::from_iter(words.map(|word| cut_middle(word, KEPT_BYTES_PER_WORD)));
    cut_middle(&text, KEPT_BYTES).into_owned().into()
}

/// Keeps `kept_bytes` at each end.
fn cut_middle(text: &str, kept_bytes: usize) -> Cow<'_, str> {
    const GAP: &str = " [...] ";
    if text.len() <= 2 * kept_bytes + GAP.len() {
        return text.into();
    }
    let start = &text[..text.floor_char_boundary(kept_bytes)];
    let end = &text[text.ceil_char_boundary(text.len() - kept_bytes)..];
    [start, GAP, end].concat().into()
}
