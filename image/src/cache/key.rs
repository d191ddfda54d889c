//! Content keys.

use sha2::{Digest, Sha256};

/// Names an entry by all that its content depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    kind: String,
    digest: [u8; 32],
}

impl Key {
    /// Starts a key. `kind` is a short word such as "kernel", which begins the entry's folder name.
    pub fn new(kind: &str) -> Self {
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        Self {
            kind: kind.chars().take(64).map(plain).collect(),
            digest: Sha256::digest(kind).into(),
        }
    }

    /// Adds an input. The order of inputs and the boundaries between them count.
    #[must_use]
    pub fn with(mut self, input: impl AsRef<[u8]>) -> Self {
        let hasher = Sha256::new_with_prefix(self.digest).chain_update(input);
        self.digest = hasher.finalize().into();
        self
    }

    /// `KIND-HASH`, which holds no dot and no slash.
    pub(super) fn name(&self) -> String {
        let hash = self.digest[..16]
            .iter()
            .fold(0, |hash, &byte| hash << 8 | u128::from(byte));
        format!("{}-{hash:032x}", self.kind)
    }
}

/// The kind in a [`Key::name`].
pub(super) fn kind_of(name: &str) -> Option<&str> {
    let (kind, hash) = name.rsplit_once('-')?;
    (hash.len() == 32).then_some(kind)
}
