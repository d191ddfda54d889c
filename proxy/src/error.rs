//! The errors of setting a proxy up. None of them ever holds a secret.

use std::io;
use std::path::PathBuf;

/// Why a policy, or a part of one, was not accepted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyError {
    /// A rule, name, path or setting is malformed or ambiguous.
    #[error("{text:?} {cause}")]
    #[non_exhaustive]
    Invalid {
        /// What was given, shortened and without credentials.
        text: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The file is not TOML, or its keys and tables are not those of a policy.
    #[error("{0}")]
    Format(String),
    /// A policy, secret or certificate file can't be read.
    #[error("can't read {path:?}: {cause}")]
    #[non_exhaustive]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Another error, with its place in the policy's text.
    #[error("line {line}: {cause}")]
    #[non_exhaustive]
    AtLine {
        /// Counted from 1.
        line: usize,
        /// The error on that line.
        cause: Box<PolicyError>,
    },
}

impl PolicyError {
    pub(crate) fn invalid(text: &str, cause: impl Into<String>) -> Self {
        // A pasted URL may carry a password before its host, or a token in its query.
        let mut text = match text.rsplit_once('@') {
            Some((_, rest)) => format!("...@{rest}"),
            None => text.to_owned(),
        };
        if let Some(query) = text.find('?') {
            text.replace_range(query.., "?...");
        }
        Self::Invalid {
            text: shorten(&text),
            cause: cause.into(),
        }
    }

    pub(crate) fn at_line(self, line: usize) -> Self {
        Self::AtLine {
            line,
            cause: Box::new(self),
        }
    }
}

/// Why the inspection authority could not be made or loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AuthorityError {
    /// Making a key or signing a certificate failed.
    #[error("can't make a certificate: {0}")]
    Signing(String),
    /// The text is not what [`to_pem`](crate::CertificateAuthority::to_pem) writes.
    #[error("the saved certificate authority is unusable ({0}); delete it to get a new one")]
    Unusable(String),
}

/// Truncates text to a length that suits a message.
pub(crate) fn shorten(text: &str) -> String {
    const MAX_CHARS: usize = 256;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
