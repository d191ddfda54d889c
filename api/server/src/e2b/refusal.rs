//! Why a request failed, in the terms that E2B's clients tell apart.

use std::fmt::Display;
use std::io::ErrorKind;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use spacelet_vmm::Error;

use crate::Problem;
use crate::problem::shorten;

pub type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Invalid,
    Unsupported,
    Unauthorized,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    DiskFull,
    Busy,
    TimedOut,
    /// Events were dropped.
    Lost,
    /// The sandbox doesn't run.
    Gone,
    Unavailable,
    Internal,
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn connect_name(self) -> &'static str {
        match self {
            Self::Invalid | Self::TooLarge => "invalid_argument",
            Self::Unsupported => "unimplemented",
            Self::Unauthorized => "unauthenticated",
            Self::Forbidden => "permission_denied",
            Self::NotFound => "not_found",
            Self::Conflict => "already_exists",
            Self::DiskFull | Self::Busy => "resource_exhausted",
            Self::TimedOut => "deadline_exceeded",
            Self::Lost => "data_loss",
            Self::Gone | Self::Unavailable => "unavailable",
            Self::Internal => "internal",
        }
    }

    /// Our own nearest kind, and the status where E2B's differs from that one's.
    fn counterpart(self) -> (crate::Code, Option<StatusCode>) {
        use crate::Code as Ours;
        match self {
            Self::Invalid | Self::Unsupported => (Ours::Invalid, None),
            Self::Unauthorized => (Ours::Unauthorized, None),
            Self::Forbidden => (Ours::Forbidden, None),
            Self::NotFound => (Ours::NotFound, None),
            Self::Conflict | Self::Lost => (Ours::Conflict, None),
            Self::TooLarge => (Ours::TooLarge, None),
            Self::DiskFull => (Ours::DiskFull, Some(StatusCode::INSUFFICIENT_STORAGE)),
            Self::Busy => (Ours::Busy, None),
            Self::TimedOut => (Ours::Internal, Some(StatusCode::GATEWAY_TIMEOUT)),
            Self::Gone => (Ours::Lost, Some(StatusCode::BAD_GATEWAY)),
            Self::Unavailable => (Ours::Unavailable, None),
            Self::Internal => (Ours::Internal, None),
        }
    }
}

impl Refusal {
    pub fn new(code: Code, message: impl Display) -> Self {
        let message = shorten(&message.to_string()).into();
        Self { code, message }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::Invalid, message)
    }

    pub fn unsupported(what: impl Display) -> Self {
        Self::new(
            Code::Unsupported,
            format!("Spacelet does not support {what}"),
        )
    }

    /// The SDKs look for these words.
    fn gone(why: impl Display) -> Self {
        Self::new(
            Code::Gone,
            format!("A running sandbox was not found: {why}"),
        )
    }

    /// For a request to a sandbox, rather than about one.
    pub fn of_guest(problem: Problem) -> Self {
        use crate::Code::{Lost, NotFound, Paused};
        match problem.code {
            NotFound | Paused | Lost => Self::gone(problem),
            _ => problem.into(),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (ours, status) = self.code.counterpart();
        let status = status.unwrap_or(ours.status());
        let body = Json(json!({"code": status.as_u16(), "message": self.message}));
        let mut response = ours.because(&self.message).respond_with(body);
        *response.status_mut() = status;
        // For `connect::speak`.
        response.extensions_mut().insert(self);
        response
    }
}

/// Answers with the problem's own status, and a body that E2B's clients can read.
pub fn respond_to_sdk(problem: Problem) -> Response {
    let code = problem.code.status().as_u16();
    let body = Json(json!({"code": code, "message": problem.detail}));
    problem.respond_with(body)
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        use crate::Code as Ours;
        let code = match problem.code {
            Ours::Invalid | Ours::MethodNotAllowed | Ours::PortClosed => Code::Invalid,
            Ours::Unauthorized => Code::Unauthorized,
            Ours::Forbidden => Code::Forbidden,
            Ours::NotFound | Ours::Lost => Code::NotFound,
            Ours::Conflict | Ours::Paused => Code::Conflict,
            Ours::TooLarge => Code::TooLarge,
            Ours::DiskFull => Code::DiskFull,
            Ours::Busy => Code::Busy,
            Ours::Unavailable => Code::Unavailable,
            Ours::Internal => Code::Internal,
        };
        Self::new(code, problem)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Stopped { .. } => Self::gone(error),
            // The SDKs take a conflict to mean that the folder which they asked for is there.
            Error::Guest {
                kind: ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty,
                ..
            } => Self::invalid(error),
            _ => Problem::from(error).into(),
        }
    }
}
