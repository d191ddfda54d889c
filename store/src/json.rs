//! The JSON form of a stored struct: a field `version`, the struct's own fields, and last a field
//! `crc32` with the checksum of all bytes before its comma.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

/// The bytes to store for the struct `body`.
pub fn encode(body: impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(&Versioned {
        version: VERSION,
        body,
    })?;
    bytes.truncate(bytes.len() - b"\n}".len());
    bytes.extend(trailer(&bytes).bytes());
    Ok(bytes)
}

/// The struct that is stored in `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let (content, end) = bytes.split_at(bytes.len().saturating_sub(trailer(&[]).len()));
    match serde_json::from_slice::<Versioned<()>>(bytes)?.version {
        VERSION if end == trailer(content).as_bytes() => Ok(serde_json::from_slice(bytes)?),
        VERSION => Err(io::Error::other(
            "it is altered or damaged; restore it from a backup, or delete it",
        )),
        later => Err(io::Error::other(format!(
            "it has version {later}, which only a later release reads"
        ))),
    }
}

/// The `crc32` field that follows `content`, and the closing brace.
fn trailer(content: &[u8]) -> String {
    format!(",\n  \"crc32\": \"{:08x}\"\n}}\n", crc32fast::hash(content))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str = r#"{
  "version": 1,
  "id": "8c1d7a9e52b04f36",
  "name": "builds",
  "profile": "default",
  "sha256": "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b",
  "created_at": "2026-12-01T10:00:00Z",
  "crc32": "8bdcb9d7"
}
"#;

    #[derive(Serialize, Deserialize)]
    struct Key {
        id: String,
        name: String,
        profile: String,
        sha256: String,
        created_at: String,
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let key: Key = decode(GOLDEN.as_bytes()).unwrap();
        assert_eq!(key.name, "builds");
        assert_eq!(str::from_utf8(&encode(key).unwrap()), Ok(GOLDEN));
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused() {
        let whole = GOLDEN.as_bytes();
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(decode::<Key>(&flipped).is_err(), "bit {bit}");
            assert!(decode::<Key>(&whole[..bit / 8]).is_err(), "bit {bit}");
        }
    }
}
