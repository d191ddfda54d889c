//! The network rules that a request gives a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Where a sandbox may connect, within its key's ceiling.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Policy)]
pub struct Egress {
    /// Rules such as `example.com` or `*.example.com:22`. Without this, the key's default.
    /// `*:*` stands for all that the ceiling allows.
    pub allow: Option<Vec<String>>,
    /// Rules that beat those.
    pub deny: Vec<String>,
    /// Headers for the proxy to set, which the sandbox never sees.
    pub secrets: Vec<HeaderSecret>,
}

/// A header for HTTPS requests to one host, which still needs a rule that allows it.
#[derive(Clone, derive_more::Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[debug("a secret in {header} for {host}")]
#[serde(deny_unknown_fields)]
#[schema(as = Secret)]
pub struct HeaderSecret {
    pub host: String,
    pub header: String,
    pub value: String,
}
