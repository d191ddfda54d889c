//! The stored description of a user's template.

use std::io;

use serde::{Deserialize, Serialize};
use spacelet_error::SnapshotProblem;
use spacelet_machine::snapshot::Envelope;
use spacelet_protocol::Settings;

pub(super) const FILE: &str = "manifest";

const ENVELOPE: Envelope = Envelope {
    file: FILE,
    magic: *b"SPLTTMPL",
    version: 1,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// That of its root disk.
    pub(crate) id: String,
    pub(crate) checksum: u32,
    /// As the recipe named it.
    pub(crate) source: String,
    pub(crate) unix_seconds: u64,
    /// A copy of the disk's file, which has a version of its own.
    pub(crate) settings: Vec<u8>,
}

impl Record {
    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        ENVELOPE.encode(self)
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, SnapshotProblem> {
        let record: Self = ENVELOPE.decode(bytes)?;
        let is_sound = record.id.bytes().all(|byte| byte.is_ascii_hexdigit())
            && Settings::from_file(&record.settings).is_some();
        (is_sound.then_some(record)).ok_or_else(|| SnapshotProblem::Damaged(FILE.into()))
    }

    pub(super) fn disk_name(&self) -> String {
        format!("root-{}.squashfs", self.id)
    }

    pub(super) fn settings(&self) -> Settings {
        Settings::from_file(&self.settings).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = b"SPLTTMPL\x01\0\0\0\xb5\x99\xb6\xec\x02ab\x07\x04base\xac\x02\x12SPLTSETS\x01\0\0\0\0\0\0\0\0\0";

    #[test]
    fn version_1_keeps_its_bytes() {
        let record = Record {
            id: "ab".into(),
            checksum: 7,
            source: "base".into(),
            unix_seconds: 300,
            settings: Settings::default().to_file(),
        };
        assert_eq!(record.encode().unwrap(), VERSION_1);
        assert_eq!(Record::decode(VERSION_1), Ok(record));
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        for index in 0..VERSION_1.len() {
            let mut flipped = VERSION_1.to_vec();
            flipped[index] ^= 1 << (index % 8);
            assert!(Record::decode(&flipped).is_err(), "{index}");
            assert!(Record::decode(&VERSION_1[..index]).is_err(), "{index}");
        }
    }
}
