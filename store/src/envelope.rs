//! The binary form of a stored struct.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// One kind of binary record: a magic, a version and a CRC-32 of the body, then the body in
/// postcard. Each number is a little-endian `u32`.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// What errors call the record's file.
    pub file: &'static str,
    /// The record's first bytes.
    pub magic: [u8; 8],
    /// The only version that is written and read.
    pub version: u32,
}

/// Why bytes are not the record that an [`Envelope`] describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The magic differs.
    #[error("it is another kind of file")]
    Foreign,
    /// The record has this other version.
    #[error("it has format version {0}, which only a later release reads")]
    Version(u32),
    /// The record is truncated or altered. This holds [`Envelope::file`].
    #[error("its {0} file is truncated or altered")]
    Damaged(&'static str),
}

impl Envelope {
    /// The bytes to store for `body`.
    pub fn encode(&self, body: &impl Serialize) -> io::Result<Vec<u8>> {
        let body = postcard::to_stdvec(body).map_err(io::Error::other)?;
        let version = self.version.to_le_bytes();
        let checksum = crc32fast::hash(&body).to_le_bytes();
        Ok([&self.magic[..], &version, &checksum, &body].concat())
    }

    /// The body of the record in `bytes`.
    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, DecodeError> {
        let damaged = DecodeError::Damaged(self.file);
        let Some(rest) = bytes.strip_prefix(&self.magic) else {
            let is_truncated = self.magic.starts_with(bytes);
            return Err(if is_truncated {
                damaged
            } else {
                DecodeError::Foreign
            });
        };
        let (version, rest) = rest.split_first_chunk().ok_or(damaged)?;
        let version = u32::from_le_bytes(*version);
        if version != self.version {
            return Err(DecodeError::Version(version));
        }
        // Decoding alone can't catch damage: KVM's structs, for one, are silently padded or cut.
        let (checksum, body) = rest.split_first_chunk().ok_or(damaged)?;
        if crc32fast::hash(body).to_le_bytes() != *checksum {
            return Err(damaged);
        }
        postcard::from_bytes(body).map_err(|_| damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Body = (String, u32, String, u64, Vec<u8>);

    const ENVELOPE: Envelope = Envelope {
        file: "manifest",
        magic: *b"SPLTTMPL",
        version: 1,
    };
    const GOLDEN: &[u8] = b"SPLTTMPL\x01\0\0\0\xb5\x99\xb6\xec\x02ab\x07\x04base\xac\x02\x12SPLTSETS\x01\0\0\0\0\0\0\0\0\0";

    #[test]
    fn a_record_keeps_its_bytes() {
        let settings = b"SPLTSETS\x01\0\0\0\0\0\0\0\0\0".to_vec();
        let body: Body = ("ab".into(), 7, "base".into(), 300, settings);
        assert_eq!(ENVELOPE.encode(&body).unwrap(), GOLDEN);
        assert_eq!(ENVELOPE.decode(GOLDEN), Ok(body));
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused_with_its_reason() {
        let damaged = DecodeError::Damaged("manifest");
        for bit in 0..GOLDEN.len() * 8 {
            let mut flipped = GOLDEN.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            let expected = match bit {
                0..64 => DecodeError::Foreign,
                64..96 => DecodeError::Version(1 ^ (1 << (bit - 64))),
                _ => damaged,
            };
            assert_eq!(ENVELOPE.decode::<Body>(&flipped), Err(expected));
            assert_eq!(ENVELOPE.decode::<Body>(&GOLDEN[..bit / 8]), Err(damaged));
        }
    }
}
