//! Values that the proxy adds to requests, and that the guest never holds.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{CONTENT_LENGTH, HOST, HeaderName, HeaderValue, TRANSFER_ENCODING};

use super::PolicyInputs;
use super::rule::{Effect, Rule};
use crate::PolicyError;
use crate::headers::HOP_BY_HOP;

/// The value of a header that must stay on the host. It can't be read back or printed.
#[derive(Clone, derive_more::Debug)]
#[debug("Secret(..)")]
pub struct Secret(String);

impl Secret {
    /// Takes the value as it is.
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    /// Reads a variable of this process's environment now, without surrounding white space.
    pub fn from_env(variable: &str) -> Result<Self, PolicyError> {
        Self::read_variable(variable, &mut PolicyInputs::default())
    }

    pub(super) fn read_variable(
        name: &str,
        inputs: &mut PolicyInputs,
    ) -> Result<Self, PolicyError> {
        // The name isn't repeated: a token pasted in its place would end up in the message.
        Self::trimmed(inputs.variable(name)).ok_or_else(|| {
            PolicyError::Format(
                "the secret's environment variable is unset or empty; export it first".into(),
            )
        })
    }

    /// Reads a file now, without surrounding white space.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        Self::read_file(path.as_ref(), &mut PolicyInputs::default())
    }

    pub(super) fn read_file(path: &Path, inputs: &mut PolicyInputs) -> Result<Self, PolicyError> {
        inputs.secret_files.push(path.into());
        Self::trimmed(&inputs.file(path)?)
            .ok_or_else(|| PolicyError::invalid(&path.to_string_lossy(), "is empty"))
    }

    fn trimmed(text: &str) -> Option<Self> {
        Some(text.trim())
            .filter(|value| !value.is_empty())
            .map(Self::new)
    }

    /// Puts text such as `"Bearer "` before the value.
    #[must_use]
    pub fn with_prefix(self, prefix: &str) -> Self {
        Self(format!("{prefix}{}", self.0))
    }

    /// Makes the value this user's password in HTTP basic authentication, as git servers want it.
    #[must_use]
    pub fn with_basic_user(self, user: &str) -> Self {
        Self(BASE64_STANDARD.encode(format!("{user}:{}", self.0))).with_prefix("Basic ")
    }

    /// A sensitive value is hidden from `Debug` and kept out of HTTP/2's compression tables.
    pub(crate) fn header_value(&self) -> Option<HeaderValue> {
        let mut value = HeaderValue::from_str(&self.0).ok()?;
        value.set_sensitive(true);
        Some(value)
    }
}

/// A header to set on requests to one host.
#[derive(Clone, Debug)]
pub(crate) struct SecretHeader {
    pub rule: Rule,
    pub header: HeaderName,
    pub value: HeaderValue,
}

impl SecretHeader {
    pub(crate) fn new(host: &str, header: &str, secret: &Secret) -> Result<Self, PolicyError> {
        let rule = Rule::parse(host, Effect::Allow)?;
        if rule.single_host().is_none() {
            return Err(PolicyError::invalid(
                host,
                "is a pattern; a secret goes to one named host",
            ));
        }
        // The message doesn't repeat `header`, in case it is a whole pasted header with its value.
        let name: HeaderName = header.trim().parse().map_err(|_| {
            PolicyError::Format(
                "the secret's header must be a bare name, like Authorization".into(),
            )
        })?;
        if HOP_BY_HOP.contains(&name.as_str())
            || [HOST, CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name)
        {
            return Err(PolicyError::invalid(
                header,
                "steers the connection and can't carry a secret",
            ));
        }
        let value = secret.header_value().ok_or_else(|| {
            PolicyError::invalid(
                host,
                "has a secret or prefix that is not one line of printable ASCII",
            )
        })?;
        Ok(Self {
            rule,
            header: name,
            value,
        })
    }
}
