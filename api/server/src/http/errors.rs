//! A [`Problem`] as an HTTP response: an RFC 9457 problem document.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Code, Problem};

pub const PROBLEM_MEDIA_TYPE: &str = "application/problem+json";

/// An RFC 9457 problem document.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Problem)]
pub struct ProblemDocument {
    /// The status's usual phrase.
    pub title: String,
    pub status: u16,
    pub code: Code,
    /// The cause, for people.
    pub detail: String,
}

impl Code {
    pub(crate) fn status(self) -> StatusCode {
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

impl From<Problem> for ProblemDocument {
    fn from(problem: Problem) -> Self {
        let status = problem.code.status();
        Self {
            title: status.canonical_reason().unwrap_or_default().into(),
            status: status.as_u16(),
            code: problem.code,
            detail: problem.detail,
        }
    }
}

impl Problem {
    /// A response with this problem's status and headers, and a body in any protocol's format.
    pub(crate) fn respond_with(self, body: impl IntoResponse) -> Response {
        let headers = match self.code {
            Code::Busy | Code::Unavailable => Some([(header::RETRY_AFTER, "1")]),
            Code::Unauthorized => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        // The router logs the problem, which it finds in the extension.
        (self.code.status(), headers, Extension(self), body).into_response()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let document = Json(ProblemDocument::from(self.clone()));
        self.respond_with(([(header::CONTENT_TYPE, PROBLEM_MEDIA_TYPE)], document))
    }
}
