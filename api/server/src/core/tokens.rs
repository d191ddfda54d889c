//! The tokens that give access to one sandbox without a key.

use serde::{Deserialize, Serialize};

use crate::{Result, secret};

/// What a token gives access to. Each scope includes the scopes before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TokenScope {
    Ports,
    /// Listing, starting, restarting and removing contexts, but not running cells in them.
    Contexts,
    /// Processes, files and cells, as any account.
    Everything,
}

/// A sandbox's token for each scope.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    pub ports: String,
    pub contexts: String,
    pub everything: String,
}

impl Tokens {
    pub(super) fn generate() -> Result<Self> {
        Ok(Self {
            ports: secret::random::<24>()?,
            contexts: secret::random::<24>()?,
            everything: secret::random::<24>()?,
        })
    }

    pub(super) fn scope_of(&self, token: &str) -> Option<TokenScope> {
        let scopes = [
            (&self.ports, TokenScope::Ports),
            (&self.contexts, TokenScope::Contexts),
            (&self.everything, TokenScope::Everything),
        ];
        scopes
            .into_iter()
            .find(|(own, _)| secret::equal(own, token))
            .map(|(_, scope)| scope)
    }
}
