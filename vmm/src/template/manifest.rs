//! The stored description of a user's template.

use std::io;

use serde::{Deserialize, Serialize};
use spacelet_error::SnapshotProblem;
use spacelet_protocol::Settings;
use spacelet_store::{Envelope, Layout, MANIFEST};

/// The file with a random id that lasts until the template is removed. A server shares the
/// template by that id.
pub(super) const IDENTITY: &str = "identity";

/// The files in the store of users' templates.
pub(super) const LAYOUT: Layout = Layout {
    draft: "unfinished",
    is_ours: |file| file == IDENTITY || (file.starts_with("root-") && file.ends_with(".squashfs")),
    files_in_use: |bytes| {
        let manifest = TemplateManifest::decode(bytes).ok()?;
        Some(vec![manifest.disk_name(), IDENTITY.into()])
    },
    sharing: None,
};

const ENVELOPE: Envelope = Envelope {
    file: MANIFEST,
    magic: *b"SPLTTMPL",
    version: 1,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TemplateManifest {
    /// The id of its root disk.
    pub(crate) id: String,
    /// The checksum of its root disk.
    pub(crate) checksum: u32,
    /// What it was built from, as the recipe named it.
    pub(crate) source: String,
    pub(crate) unix_seconds: u64,
    /// A copy of the disk's settings file, which has its own format version.
    pub(crate) settings: Vec<u8>,
}

impl TemplateManifest {
    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        ENVELOPE.encode(self)
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, SnapshotProblem> {
        let manifest: Self = ENVELOPE.decode(bytes)?;
        let is_valid = manifest.id.bytes().all(|byte| byte.is_ascii_hexdigit())
            && Settings::from_file(&manifest.settings).is_some();
        if is_valid {
            Ok(manifest)
        } else {
            Err(SnapshotProblem::Damaged(MANIFEST.into()))
        }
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
        let manifest = TemplateManifest {
            id: "ab".into(),
            checksum: 7,
            source: "base".into(),
            unix_seconds: 300,
            settings: Settings::default().to_file(),
        };
        assert_eq!(manifest.encode().unwrap(), VERSION_1);
        assert_eq!(TemplateManifest::decode(VERSION_1), Ok(manifest));
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        for index in 0..VERSION_1.len() {
            let mut flipped = VERSION_1.to_vec();
            flipped[index] ^= 1 << (index % 8);
            assert!(TemplateManifest::decode(&flipped).is_err(), "{index}");
            assert!(
                TemplateManifest::decode(&VERSION_1[..index]).is_err(),
                "{index}"
            );
        }
    }
}
