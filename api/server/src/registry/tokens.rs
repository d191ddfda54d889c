//! What opens one sandbox to those who have no key.

use serde::{Deserialize, Serialize};

use crate::{Result, secret};

/// How far a token reaches. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Ports,
    /// Listing, starting, restarting and removing E2B's contexts, but not running cells in them.
    /// E2B's clients send only their traffic token with these calls.
    Contexts,
    /// Processes, files and cells, as any account.
    Everything,
}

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

    /// `None` unless it is one of these.
    pub fn reach_of(&self, token: &str) -> Option<Reach> {
        let all = [
            (&self.ports, Reach::Ports),
            (&self.contexts, Reach::Contexts),
            (&self.everything, Reach::Everything),
        ];
        (all.into_iter()).find_map(|(own, reach)| secret::same(own, token).then_some(reach))
    }
}
