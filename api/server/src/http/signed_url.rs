//! A URL for one file, which E2B's clients sign with a sandbox's token.

use axum::http::Method;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;

use crate::{Code, Result};

/// The limit on the path and the user's name of a signed URL, together.
const MAX_SIGNED_BYTES: usize = 4096 + 256;

/// The query of `/files`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

/// `digest` claims to be the SHA-256 of `prefix`, a token and `suffix`.
#[derive(Debug, PartialEq)]
pub struct Signature {
    pub prefix: String,
    pub suffix: String,
    /// Empty if the signature is malformed.
    pub digest: Vec<u8>,
}

impl FileQuery {
    pub fn signature(&self, method: &Method) -> Result<Option<Signature>> {
        let Some(signature) = &self.signature else {
            return Ok(None);
        };
        let [path, user] =
            [&self.path, &self.username].map(|field| field.as_deref().unwrap_or_default());
        if path.len() + user.len() > MAX_SIGNED_BYTES {
            return Err(Code::Invalid.because("the path and the user's name are too long"));
        }
        let operation = if method == Method::POST {
            "write"
        } else {
            "read"
        };
        let encoded = signature.strip_prefix("v1_").unwrap_or_default();
        Ok(Some(Signature {
            prefix: format!("{path}:{operation}:{user}:"),
            suffix: self
                .signature_expiration
                .map(|time| format!(":{time}"))
                .unwrap_or_default(),
            digest: BASE64_STANDARD_NO_PAD.decode(encoded).unwrap_or_default(),
        }))
    }
}
