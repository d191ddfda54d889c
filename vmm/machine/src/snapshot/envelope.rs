//! What surrounds a stored struct: a magic, a version and a CRC-32, ahead of the body in postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_error::SnapshotProblem;

/// One kind of file.
pub struct Envelope {
    /// What errors call it.
    pub file: &'static str,
    /// Its first bytes.
    pub magic: [u8; 8],
    /// The version of its body.
    pub version: u32,
}

impl Envelope {
    /// The file's bytes for `body`.
    pub fn encode(&self, body: &impl Serialize) -> std::io::Result<Vec<u8>> {
        let body = postcard::to_stdvec(body).map_err(std::io::Error::other)?;
        let (version, checksum) = (self.version, crc32fast::hash(&body));
        let numbers = [version.to_le_bytes(), checksum.to_le_bytes()];
        Ok([&self.magic[..], numbers.as_flattened(), &body].concat())
    }

    /// Checks a file's bytes, and returns its body.
    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, SnapshotProblem> {
        let damaged = || SnapshotProblem::Damaged(self.file.into());
        if (bytes.iter().zip(self.magic)).any(|(byte, magic)| *byte != magic) {
            return Err(SnapshotProblem::Foreign);
        }
        let rest = bytes.get(self.magic.len()..).ok_or_else(damaged)?;
        let (version, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
        let version = u32::from_le_bytes(*version);
        if version != self.version {
            return Err(SnapshotProblem::Version(version));
        }
        // KVM's structs are silently padded or cut when decoded, so only this can catch damage.
        let (checksum, body) = rest.split_first_chunk().ok_or_else(damaged)?;
        if crc32fast::hash(body).to_le_bytes() != *checksum {
            return Err(damaged());
        }
        postcard::from_bytes(body).map_err(|_| damaged())
    }
}
