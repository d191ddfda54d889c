//! Why a request failed, in the terms that E2B's clients tell apart.

use std::fmt::Display;
use std::io::ErrorKind;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use spacelet_vmm::Error;

use crate::problem::shorten;
use crate::{Code, Problem};

pub type Result<T, E = E2bError> = std::result::Result<T, E>;

/// The server's own codes, and those that only this protocol has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    Native(Code),
    Unsupported,
    TimedOut,
    EventsDropped,
    NotRunning,
}

#[derive(Clone, Debug)]
pub struct E2bError {
    pub code: ErrorCode,
    pub message: String,
}

impl From<Code> for ErrorCode {
    /// Maps the codes that E2B lacks to the nearest that it has.
    fn from(code: Code) -> Self {
        Self::Native(match code {
            Code::MethodNotAllowed | Code::PortClosed => Code::Invalid,
            Code::Lost => Code::NotFound,
            Code::Paused => Code::Conflict,
            _ => code,
        })
    }
}

impl ErrorCode {
    /// The code's name in the Connect protocol.
    pub fn connect_name(self) -> &'static str {
        match self {
            Self::Native(Code::Invalid | Code::TooLarge) => "invalid_argument",
            Self::Native(Code::Unauthorized) => "unauthenticated",
            Self::Native(Code::Forbidden) => "permission_denied",
            Self::Native(Code::NotFound) => "not_found",
            Self::Native(Code::Conflict) => "already_exists",
            Self::Native(Code::DiskFull | Code::Busy) => "resource_exhausted",
            Self::Native(Code::Unavailable) | Self::NotRunning => "unavailable",
            Self::Native(_) => "internal",
            Self::Unsupported => "unimplemented",
            Self::TimedOut => "deadline_exceeded",
            Self::EventsDropped => "data_loss",
        }
    }
}

impl E2bError {
    pub fn new(code: impl Into<ErrorCode>, message: impl Display) -> Self {
        Self {
            code: code.into(),
            message: shorten(&message.to_string()).into(),
        }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::Invalid, message)
    }

    pub fn unsupported(what: impl Display) -> Self {
        Self::new(
            ErrorCode::Unsupported,
            format!("Spacelet does not support {what}"),
        )
    }

    /// The SDKs match on this wording.
    fn not_running(cause: impl Display) -> Self {
        Self::new(
            ErrorCode::NotRunning,
            format!("A running sandbox was not found: {cause}"),
        )
    }

    /// For a request to a sandbox's services, as opposed to the control plane.
    pub fn for_service(problem: Problem) -> Self {
        match problem.code {
            Code::NotFound | Code::Paused | Code::Lost => Self::not_running(problem),
            _ => problem.into(),
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.code == ErrorCode::Native(Code::NotFound)
    }
}

impl IntoResponse for E2bError {
    fn into_response(self) -> Response {
        let (native, status) = match self.code {
            ErrorCode::Native(Code::DiskFull) => (Code::DiskFull, StatusCode::INSUFFICIENT_STORAGE),
            ErrorCode::Native(code) => (code, code.status()),
            ErrorCode::Unsupported => (Code::Invalid, StatusCode::BAD_REQUEST),
            ErrorCode::TimedOut => (Code::Internal, StatusCode::GATEWAY_TIMEOUT),
            ErrorCode::EventsDropped => (Code::Conflict, StatusCode::CONFLICT),
            ErrorCode::NotRunning => (Code::Lost, StatusCode::BAD_GATEWAY),
        };
        let body = Json(json!({"code": status.as_u16(), "message": self.message}));
        let response = native.because(&self.message).respond_with(body);
        // The Connect middleware rewrites the body from the extension.
        (status, axum::Extension(self), response).into_response()
    }
}

/// Responds with the problem's own status, and a body that E2B's clients can read.
pub fn respond_to_sdk(problem: Problem) -> Response {
    let body = Json(json!({"code": problem.code.status().as_u16(), "message": problem.detail}));
    problem.respond_with(body)
}

impl From<Problem> for E2bError {
    fn from(problem: Problem) -> Self {
        Self::new(problem.code, problem)
    }
}

impl From<Error> for E2bError {
    fn from(error: Error) -> Self {
        match error {
            Error::Stopped { .. } => Self::not_running(error),
            // The SDKs take a conflict to mean that the folder which they asked for exists.
            Error::Guest {
                kind: ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty,
                ..
            } => Self::invalid(error),
            _ => Problem::from(error).into(),
        }
    }
}
