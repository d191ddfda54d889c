//! The async form of [`spacelet_store::RecordStore`].

use std::path::PathBuf;

use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::Result;

pub struct RecordStore {
    pub blocking: spacelet_store::RecordStore,
}

impl RecordStore {
    pub fn open(folder: PathBuf) -> Result<Self> {
        Ok(Self {
            blocking: spacelet_store::RecordStore::open(folder)?,
        })
    }

    pub async fn put(&self, id: &str, body: impl Serialize + Send + 'static) -> Result<()> {
        let store = self.blocking.clone();
        let id = id.to_owned();
        Ok(spawn_blocking(move || store.put(&id, body)).await??)
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        let store = self.blocking.clone();
        let id = id.to_owned();
        Ok(spawn_blocking(move || store.remove(&id)).await??)
    }
}

#[cfg(test)]
pub mod tests {
    use std::fs;

    use serde::de::DeserializeOwned;
    use spacelet_store::json::{decode, encode};

    use super::*;
    use crate::core::keys::KeyRecord;
    use crate::core::records::{SandboxRecord, SnapshotRecord};
    use crate::core::usage::UsageRecord;
    use crate::core::volumes::VolumeRecord;
    use crate::{Code, Problem};

    pub fn assert_round_trip<T: Serialize + DeserializeOwned>(golden: &str) {
        let bytes = encode(decode::<T>(golden.as_bytes()).unwrap()).unwrap();
        assert_eq!(str::from_utf8(&bytes), Ok(golden));
    }

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        assert_round_trip::<KeyRecord>(include_str!("golden/key-v1.json"));
        assert_round_trip::<KeyRecord>(include_str!("golden/revoked-key-v1.json"));
        assert_round_trip::<KeyRecord>(include_str!("golden/admin-key-v1.json"));
        assert_round_trip::<UsageRecord>(include_str!("golden/usage-v1.json"));
        assert_round_trip::<SandboxRecord>(include_str!("golden/sandbox-v1.json"));
        assert_round_trip::<SnapshotRecord>(include_str!("golden/snapshot-v1.json"));
        assert_round_trip::<SnapshotRecord>(include_str!("golden/checkpoint-v1.json"));
        assert_round_trip::<VolumeRecord>(include_str!("golden/volume-v1.json"));
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_refused() {
        let whole = include_bytes!("golden/key-v1.json");
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(decode::<KeyRecord>(&flipped).is_err(), "bit {bit}");
            assert!(decode::<KeyRecord>(&whole[..bit / 8]).is_err());
        }
    }

    #[test]
    fn drafts_are_deleted_and_a_later_version_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let store = RecordStore::open(folder.path().into()).unwrap().blocking;
        fs::write(folder.path().join(".draft-1"), "{").unwrap();
        assert!(store.load::<KeyRecord>().unwrap().is_empty());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        fs::write(folder.path().join("a.json"), r#"{"version": 2}"#).unwrap();
        let Problem { code, detail } = store.load::<KeyRecord>().unwrap_err().into();
        assert_eq!(code, Code::Internal);
        assert!(detail.ends_with("a.json\": it has version 2, which only a later release reads"));
    }
}
