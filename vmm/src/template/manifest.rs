//! The stored description of a user's template.

use std::io;

use serde::{Deserialize, Serialize};
use spacelet_error::SnapshotProblem;
use spacelet_image::ImageCommands;
use spacelet_protocol::Settings;
use spacelet_store::{DecodeError, Envelope, Layout, MANIFEST, Sharing};

/// The file with a random id that lasts until the template is removed. A server shares the
/// template by that id.
pub(super) const IDENTITY: &str = "identity";

/// The files in the store of users' templates.
pub(super) const LAYOUT: Layout = Layout {
    draft: "unfinished",
    is_ours: |file| file == IDENTITY || (file.starts_with("root-") && file.ends_with(".squashfs")),
    files_in_use: |bytes| {
        let manifest = TemplateManifest::decode(bytes).ok()?;
        let disks = manifest.disks().map(|disk| disk.file_name());
        Some(disks.chain([IDENTITY.into()]).collect())
    },
    sharing: Some(Sharing {
        folder: ".disks",
        is_borrowed: |_| false,
    }),
};

const ENVELOPE: Envelope = Envelope {
    file: MANIFEST,
    magic: *b"SPLTTMPL",
    version: 1,
};
/// The body of version 1, then the [`Additions`] as JSON.
const ENVELOPE_WITH_ADDITIONS: Envelope = Envelope {
    version: 2,
    ..ENVELOPE
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TemplateManifest {
    pub(crate) base: StoredDisk,
    /// What it was built from, as the recipe named it.
    pub(crate) source: String,
    pub(crate) unix_seconds: u64,
    /// A copy of the disk's settings file, which has its own format version.
    pub(crate) settings: Vec<u8>,
    #[serde(skip)]
    pub(crate) additions: Additions,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredDisk {
    pub(crate) id: String,
    pub(crate) checksum: u32,
}

/// What version 1 lacks. Add only fields that have a default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Additions {
    /// The disk of changes to the base.
    pub(crate) top: Option<StoredDisk>,
    pub(crate) commands: ImageCommands,
}

impl StoredDisk {
    pub(super) fn file_name(&self) -> String {
        format!("root-{}.squashfs", self.id)
    }
}

impl TemplateManifest {
    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        ENVELOPE_WITH_ADDITIONS.encode(&(self, serde_json::to_string(&self.additions)?))
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, SnapshotProblem> {
        let damaged = || SnapshotProblem::Damaged(MANIFEST.into());
        let manifest = match ENVELOPE.decode(bytes) {
            Err(DecodeError::Version(2)) => {
                let (manifest, json): (Self, String) = ENVELOPE_WITH_ADDITIONS.decode(bytes)?;
                Self {
                    additions: serde_json::from_str(&json).map_err(|_| damaged())?,
                    ..manifest
                }
            }
            manifest => manifest?,
        };
        let is_hexadecimal =
            |disk: &StoredDisk| disk.id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_valid = manifest.disks().all(is_hexadecimal)
            && Settings::from_file(&manifest.settings).is_some();
        is_valid.then_some(manifest).ok_or_else(damaged)
    }

    /// The base, then the top if there is one.
    pub(super) fn disks(&self) -> impl Iterator<Item = &StoredDisk> {
        [&self.base].into_iter().chain(&self.additions.top)
    }

    pub(super) fn settings(&self) -> Settings {
        Settings::from_file(&self.settings).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = b"SPLTTMPL\x01\0\0\0\xb5\x99\xb6\xec\x02ab\x07\x04base\xac\x02\x12SPLTSETS\x01\0\0\0\0\0\0\0\0\0";

    fn example() -> TemplateManifest {
        TemplateManifest {
            base: StoredDisk {
                id: "ab".into(),
                checksum: 7,
            },
            source: "base".into(),
            unix_seconds: 300,
            settings: Settings::default().to_file(),
            additions: Additions::default(),
        }
    }

    #[test]
    fn version_1_opens() {
        assert_eq!(TemplateManifest::decode(VERSION_1), Ok(example()));
    }

    #[test]
    fn version_2_keeps_its_bytes() {
        let mut manifest = example();
        manifest.additions.commands.cmd = vec!["sh".into()];
        manifest.additions.top = Some(StoredDisk {
            id: "cd".into(),
            checksum: 8,
        });
        let json = br#"{"top":{"id":"cd","checksum":8},"commands":{"entrypoint":[],"cmd":["sh"],"shell":[],"on_build":[]}}"#;
        let bytes = manifest.encode().unwrap();
        assert_eq!(&bytes[..12], b"SPLTTMPL\x02\0\0\0");
        assert_eq!(
            bytes[16..],
            [&VERSION_1[16..], &[json.len() as u8], json].concat()
        );
        assert_eq!(TemplateManifest::decode(&bytes), Ok(manifest));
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
