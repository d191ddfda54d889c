//! Content keys.

use sha2::digest::Output;
use sha2::{Digest, Sha256};

const HASH_DIGITS: usize = 32;

/// Names an entry by all that its content depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    kind: String,
    digest: Output<Sha256>,
}

impl Key {
    /// Starts a key. `kind` is a short word such as "kernel", which begins the entry's folder name.
    pub fn new(kind: &str) -> Self {
        let sanitize = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        Self {
            kind: kind.chars().take(64).map(sanitize).collect(),
            digest: Sha256::digest(kind),
        }
    }

    /// Adds an input. The order of inputs and the boundaries between them count.
    #[must_use]
    pub fn with(mut self, input: impl AsRef<[u8]>) -> Self {
        let hasher = Sha256::new_with_prefix(self.digest).chain_update(input);
        self.digest = hasher.finalize();
        self
    }

    /// `KIND-HASH`, which holds no dot and no slash.
    pub fn name(&self) -> String {
        let hash = format!("{:x}", self.digest);
        format!("{}-{}", self.kind, &hash[..HASH_DIGITS])
    }
}

/// The kind in a [`Key::name`].
pub(super) fn kind_of(name: &str) -> Option<&str> {
    let (kind, hash) = name.rsplit_once('-')?;
    (hash.len() == HASH_DIGITS).then_some(kind)
}
