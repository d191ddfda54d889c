//! The file that names a saved sandbox's parts. These structs are the stored format: every later
//! release must read them, so a change takes a new version beside this one.

use std::env::consts::ARCH;
use std::io;

use serde::{Deserialize, Serialize};
use spacelet_devices::LayerMap;
use spacelet_error::SnapshotProblem;
use spacelet_machine::config::check_shape;
use spacelet_store::{Blob, BlobInfo, DecodeError, Envelope, Layout, MANIFEST, Sharing};

use super::{LayerStack, SnapshotChain, TemplateBase, part};
use crate::util::unix_time;

/// The files in a store of saved sandboxes.
pub(super) const LAYOUT: Layout = Layout {
    draft: "unfinished.part",
    is_ours: part::is_part,
    files_in_use: |bytes| Some(Manifest::decode(bytes).ok()?.part_names()),
    sharing: Some(Sharing {
        folder: ".parts",
        is_borrowed: part::is_from_template,
    }),
};
/// The most layers of memory, and of disk, that a valid manifest names.
const MAX_LAYERS: usize = 28;
const ENVELOPE: Envelope = Envelope {
    file: MANIFEST,
    magic: *b"SPLTSAVE",
    version: 1,
};
/// For a template with a top disk: the body of version 1, then that disk.
const ENVELOPE_WITH_TOP: Envelope = Envelope {
    version: 2,
    ..ENVELOPE
};
/// The architecture as Rust names it, the body of version 1, and then the top disk if there is one.
const ENVELOPE_WITH_ARCHITECTURE: Envelope = Envelope {
    version: 3,
    ..ENVELOPE
};
/// That of versions 1 and 2.
const FIRST_ARCHITECTURE: &str = "x86_64";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    #[serde(skip)]
    pub(super) architecture: String,
    pub(super) sandbox_id: String,
    pub(super) unix_millis: u64,
    pub(super) base: StoredBase,
    pub(super) state: BlobInfo,
    pub(super) memory: Vec<StoredLayer>,
    pub(super) disk: Vec<StoredLayer>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct StoredBase {
    pub(super) cpus: u8,
    pub(super) memory_size: u64,
    pub(super) protocol: u32,
    pub(super) root: BlobInfo,
    #[serde(skip)]
    pub(super) top: Option<BlobInfo>,
    pub(super) blank: BlobInfo,
    pub(super) memory: Option<BlobInfo>,
    pub(super) authority: Option<BlobInfo>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredLayer {
    pub(super) part: BlobInfo,
    /// How many bytes were live when the layer was made.
    pub(super) size: u64,
    pub(super) live: LayerMap,
}

impl Manifest {
    pub(super) fn of(sandbox_id: &str, chain: &SnapshotChain) -> io::Result<Self> {
        let state = chain.state.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self {
            architecture: ARCH.into(),
            sandbox_id: sandbox_id.into(),
            unix_millis: unix_time().as_millis() as u64,
            base: StoredBase::of(&chain.base)?,
            state: state.info()?,
            memory: StoredLayer::all_of(&chain.memory)?,
            disk: StoredLayer::all_of(&chain.disk)?,
        })
    }

    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        ENVELOPE_WITH_ARCHITECTURE.encode(&(&self.architecture, self, &self.base.top))
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, SnapshotProblem> {
        let (architecture, mut manifest, top): (String, Self, _) = match ENVELOPE.decode(bytes) {
            Err(DecodeError::Version(2)) => {
                let (manifest, top) = ENVELOPE_WITH_TOP.decode(bytes)?;
                (FIRST_ARCHITECTURE.into(), manifest, Some(top))
            }
            Err(DecodeError::Version(_)) => ENVELOPE_WITH_ARCHITECTURE.decode(bytes)?,
            manifest => (FIRST_ARCHITECTURE.into(), manifest?, None),
        };
        manifest.architecture = architecture;
        manifest.base.top = top;
        let is_valid = manifest.part_names().iter().all(|name| part::is_part(name))
            && manifest.memory.len().max(manifest.disk.len()) <= MAX_LAYERS
            && manifest
                .layers()
                .all(|layer| layer.size <= layer.part.length)
            && check_shape(manifest.base.cpus, manifest.base.memory_size).is_ok();
        if is_valid {
            Ok(manifest)
        } else {
            Err(SnapshotProblem::Damaged(MANIFEST.into()))
        }
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = &StoredLayer> {
        self.memory.iter().chain(&self.disk)
    }

    fn part_names(&self) -> Vec<String> {
        [&self.base.root, &self.base.blank, &self.state]
            .into_iter()
            .chain(&self.base.top)
            .chain(&self.base.memory)
            .chain(&self.base.authority)
            .chain(self.layers().map(|layer| &layer.part))
            .map(|part| part.name.clone())
            .collect()
    }
}

/// A valid manifest as it would be stored again, and the names of its parts.
#[cfg(feature = "fuzzing")]
pub fn read_manifest(bytes: &[u8]) -> Option<(Vec<u8>, Vec<String>)> {
    let manifest = Manifest::decode(bytes).ok()?;
    Some((manifest.encode().ok()?, manifest.part_names()))
}

impl StoredBase {
    fn of(base: &TemplateBase) -> io::Result<Self> {
        Ok(Self {
            cpus: base.cpus,
            memory_size: base.memory_size,
            protocol: base.protocol,
            root: base.root.info()?,
            top: base.top.as_ref().map(Blob::info).transpose()?,
            blank: base.blank.info()?,
            memory: base.memory.as_ref().map(Blob::info).transpose()?,
            authority: base.authority.as_ref().map(Blob::info).transpose()?,
        })
    }
}

impl StoredLayer {
    fn all_of(stack: &LayerStack) -> io::Result<Vec<Self>> {
        stack
            .0
            .iter()
            .map(|layer| {
                Ok(Self {
                    part: layer.part.info()?,
                    size: layer.size,
                    live: layer.map(),
                })
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &[u8] = include_bytes!("manifest-v1.golden");

    fn example() -> Manifest {
        let part = |role: &str, length| BlobInfo {
            name: format!("{role}-1.part"),
            length,
            checksum: crc32fast::hash(role.as_bytes()),
        };
        Manifest {
            architecture: "x86_64".into(),
            sandbox_id: "0123456789abcdef".into(),
            unix_millis: 1_700_000_000_000,
            base: StoredBase {
                cpus: 2,
                memory_size: 512 << 20,
                protocol: 1,
                root: part("root", 300 << 20),
                top: None,
                blank: part("blank", 4 << 30),
                memory: Some(part("base", 512 << 20)),
                authority: Some(part("authority", 900)),
            },
            state: part("state", 9000),
            memory: vec![StoredLayer {
                part: part("memory", 512 << 20),
                size: 0x8000,
                live: LayerMap::from_ranges([0x1000..0x3000, 0x9000..0xa000]),
            }],
            disk: vec![StoredLayer {
                part: part("disk", 0x20_0000),
                size: 0x2000,
                live: LayerMap::from_ranges([0..0x1000, 0x1f_f000..0x20_0000]),
            }],
        }
    }

    /// A record of `version` whose body has bytes before and after the body of version 1.
    fn stored(version: u8, before: &[u8], after: &[u8]) -> Vec<u8> {
        let body = [before, &GOLDEN[16..], after].concat();
        let checksum = crc32fast::hash(&body).to_le_bytes();
        [&b"SPLTSAVE"[..], &[version, 0, 0, 0], &checksum, &body].concat()
    }

    #[test]
    fn every_version_is_read_and_version_3_is_written() {
        assert_eq!(Manifest::decode(GOLDEN), Ok(example()));
        assert_eq!(example().encode().unwrap(), stored(3, b"\x06x86_64", b"\0"));

        let mut with_top = example();
        with_top.base.top = Some(BlobInfo {
            name: "top-1.part".into(),
            length: 5,
            checksum: 6,
        });
        assert!(with_top.part_names().contains(&"top-1.part".into()));
        let version_3 = stored(3, b"\x06x86_64", b"\x01\x0atop-1.part\x05\x06");
        assert_eq!(with_top.encode().unwrap(), version_3);
        for bytes in [stored(2, b"", b"\x0atop-1.part\x05\x06"), version_3] {
            assert_eq!(Manifest::decode(&bytes).as_ref(), Ok(&with_top));
        }
    }

    #[test]
    fn a_manifest_that_leads_out_of_its_folder_or_past_a_limit_is_damaged() {
        let edits: [fn(&mut Manifest); 4] = [
            |manifest| manifest.state.name = "../other/state-1.part".into(),
            |manifest| manifest.base.root.name = MANIFEST.into(),
            |manifest| manifest.base.cpus = 0,
            |manifest| {
                manifest
                    .disk
                    .extend((0..=MAX_LAYERS).flat_map(|_| example().disk))
            },
        ];
        for edit in edits {
            let mut manifest = example();
            edit(&mut manifest);
            let decoded = Manifest::decode(&manifest.encode().unwrap());
            assert_eq!(decoded, Err(SnapshotProblem::Damaged(MANIFEST.into())));
        }
    }
}
