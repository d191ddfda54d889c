//! SHA-256 digests, as images write them.

use sha2::{Digest as _, Sha256};

use crate::problem::{Problem, quoted};

/// `sha256:` and 64 hexadecimal digits, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
pub(super) struct Digest(String);

impl Digest {
    pub(super) fn parse(text: &str) -> Result<Self, Problem> {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        match text.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && hex.bytes().all(is_digit) => Ok(Self(text.into())),
            _ => Err(format!("{} is not a sha256 digest", quoted(text))),
        }
    }

    pub(super) fn of(bytes: &[u8]) -> Self {
        Self::from(Sha256::new_with_prefix(bytes))
    }

    pub(super) fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }

    pub(super) fn check(&self, found: &Self) -> Result<(), Problem> {
        if self != found {
            return Err(format!("it is corrupt: its digest is {found}, not {self}"));
        }
        Ok(())
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(format!("sha256:{:x}", hasher.finalize()))
    }
}
