//! Why a request failed. As a response it is an RFC 9457 problem document.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io::ErrorKind;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use spacelet_vmm::proxy::PolicyError;
use spacelet_vmm::{Error, StopReason};
use utoipa::ToSchema;

pub const MEDIA_TYPE: &str = "application/problem+json";
/// Of a text that may quote a request, this much of the start is kept, and as much of the end.
const KEPT_BYTES: usize = 1024;
const KEPT_BYTES_OF_WORD: usize = 128;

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
    /// The sandbox's own disk is full.
    DiskFull,
    /// A limit of the server or of the key is reached, for now.
    Busy,
    /// Nothing answers on that port of the guest.
    PortClosed,
    /// The server is starting or stopping.
    Unavailable,
    Internal,
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub code: Code,
    /// One line, with the cause.
    pub detail: String,
}

/// An RFC 9457 problem document.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Problem)]
pub struct Document {
    /// The status's usual phrase.
    pub title: String,
    pub status: u16,
    pub code: Code,
    /// The cause, for people.
    pub detail: String,
}

impl Code {
    pub fn because(self, detail: impl Display) -> Problem {
        Problem {
            code: self,
            detail: shorten(&detail.to_string()).into(),
        }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::Invalid => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Self::Conflict | Self::Paused | Self::DiskFull => StatusCode::CONFLICT,
            Self::Lost => StatusCode::GONE,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Busy => StatusCode::TOO_MANY_REQUESTS,
            Self::PortClosed => StatusCode::BAD_GATEWAY,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl Problem {
    pub fn document(self) -> Document {
        let status = self.code.status();
        Document {
            title: status.canonical_reason().unwrap_or_default().into(),
            status: status.as_u16(),
            code: self.code,
            detail: self.detail,
        }
    }

    /// A response with this problem's status and headers, and a body in any protocol's form.
    pub fn respond_with(self, body: impl IntoResponse) -> Response {
        let mut response = (self.code.status(), body).into_response();
        let mut set = |name, value| {
            (response.headers_mut()).insert(name, HeaderValue::from_static(value));
        };
        match self.code {
            Code::Busy | Code::Unavailable => set(header::RETRY_AFTER, "1"),
            Code::Unauthorized => set(header::WWW_AUTHENTICATE, "Bearer"),
            _ => {}
        }
        // For the log.
        response.extensions_mut().insert(self);
        response
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let document = Json(self.clone().document());
        self.respond_with(([(header::CONTENT_TYPE, MEDIA_TYPE)], document))
    }
}

impl Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.detail)
    }
}

impl std::error::Error for Problem {}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Invalid { .. } | Error::Step { .. } => Code::Invalid,
            Error::UnknownTemplate { .. } | Error::NotSaved { .. } => Code::NotFound,
            Error::Stopped {
                reason: StopReason::Paused,
                ..
            } => Code::Paused,
            // The server kills a sandbox only to remove it.
            Error::Stopped {
                reason: StopReason::Killed,
                ..
            } => return Code::NotFound.because("the sandbox was removed"),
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

impl From<tokio::task::JoinError> for Problem {
    fn from(error: tokio::task::JoinError) -> Self {
        Code::Internal.because(error)
    }
}

/// Leaves out the middle of a long text. An error names its cause at one end or the other.
pub fn shorten(text: &str) -> Cow<'_, str> {
    if let Cow::Borrowed(whole) = cut_middle(text, KEPT_BYTES) {
        return whole.into();
    }
    // Long words go first, since the cause may stand between them.
    let words = text.split_inclusive(' ');
    let text = String::from_iter(words.map(|word| cut_middle(word, KEPT_BYTES_OF_WORD)));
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
