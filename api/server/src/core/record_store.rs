//! Where small records are kept: in the data folder, or in the cluster's database.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_cluster::{FolderChanges, Record, RecordLock};
use spacelet_store::json;
use tokio::task::spawn_blocking;

use super::cluster::Cluster;
use crate::{Code, Result};

/// What each part of the core keeps its data in.
#[derive(Clone)]
pub struct Stores {
    /// In a cluster, it has only copies.
    pub folder: PathBuf,
    pub cluster: Option<Arc<Cluster>>,
}

/// The records of one kind.
#[derive(Clone)]
pub enum RecordStore {
    Local(spacelet_store::RecordStore),
    Shared(Arc<Cluster>, &'static str),
}

/// A change that has been stored.
pub struct Written(Option<(Arc<Cluster>, u64)>);

impl Stores {
    /// `kind` also names the records' folder.
    pub fn records(&self, kind: &'static str) -> Result<RecordStore> {
        Ok(match &self.cluster {
            Some(cluster) => RecordStore::Shared(cluster.clone(), kind),
            None => RecordStore::Local(spacelet_store::RecordStore::open(self.folder.join(kind))?),
        })
    }
}

impl RecordStore {
    /// Blocks. A cluster's records come through its feed instead.
    pub fn load<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        match self {
            Self::Local(store) => Ok(store.load()?),
            Self::Shared(..) => Ok(Vec::new()),
        }
    }

    /// For repairs of what [`load`](Self::load) has returned.
    pub fn local(&self) -> Option<&spacelet_store::RecordStore> {
        match self {
            Self::Local(store) => Some(store),
            Self::Shared(..) => None,
        }
    }

    /// Keeps other servers from changing a key's records of this kind, and applies their earlier
    /// changes. Hold it from reading this server's copy until that has been changed.
    pub async fn lock(&self, key_id: &str) -> Result<Option<RecordLock>> {
        let Self::Shared(cluster, kind) = self else {
            return Ok(None);
        };
        let lock = cluster.database.lock(&format!("{kind} {key_id}")).await?;
        cluster.feed.catch_up().await.map(|()| Some(lock))
    }

    pub async fn put(&self, id: &str, body: impl Serialize + Send + 'static) -> Result<Written> {
        self.write(id, Some(body), FolderChanges::default()).await
    }

    pub async fn remove(&self, id: &str) -> Result<Written> {
        self.remove_with(id, FolderChanges::default()).await
    }

    pub async fn remove_with(&self, id: &str, folders: FolderChanges) -> Result<Written> {
        self.write(id, None::<()>, folders).await
    }

    /// Without a `body`, deletes the record. Only a cluster has `folders`.
    pub async fn write(
        &self,
        id: &str,
        body: Option<impl Serialize + Send + 'static>,
        folders: FolderChanges,
    ) -> Result<Written> {
        match self {
            Self::Local(store) => {
                let store = store.clone();
                let id = id.to_owned();
                let write = move || match body {
                    Some(body) => store.put(&id, body),
                    None => store.remove(&id),
                };
                spawn_blocking(write).await??;
                Ok(Written(None))
            }
            Self::Shared(cluster, kind) => {
                let body = body.map(encode_body).transpose()?;
                let version = cluster.feed.write(kind, id, body.as_deref(), &folders);
                Ok(Written(Some((cluster.clone(), version.await?))))
            }
        }
    }
}

impl Written {
    /// Waits a moment for the other servers to know of it.
    pub async fn until_followed(self) {
        if let Some((cluster, version)) = self.0 {
            cluster.until_followed(version).await;
        }
    }
}

/// A record as the database has it, which is as a file would.
pub fn encode_body(record: impl Serialize) -> Result<String> {
    let bytes = json::encode(record).map_err(bad_record)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn decode_body<T: DeserializeOwned>(body: &str) -> Result<T> {
    json::decode(body.as_bytes()).map_err(bad_record)
}

/// Those of `records` that are of this kind, and have not been deleted.
pub fn records_of_kind<T: DeserializeOwned>(records: &[Record], kind: &str) -> Result<Vec<T>> {
    let of_kind = records.iter().filter(|record| record.kind == kind);
    of_kind
        .filter_map(|record| record.body.as_deref())
        .map(decode_body)
        .collect()
}

fn bad_record(error: io::Error) -> crate::Problem {
    Code::Internal.because(format!("cannot use a record in the database: {error}"))
}

#[cfg(test)]
pub mod tests {
    use std::fs;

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
        let store = spacelet_store::RecordStore::open(folder.path().into()).unwrap();
        fs::write(folder.path().join(".draft-1"), "{").unwrap();
        assert!(store.load::<KeyRecord>().unwrap().is_empty());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        fs::write(folder.path().join("a.json"), r#"{"version": 2}"#).unwrap();
        let Problem { code, detail } = store.load::<KeyRecord>().unwrap_err().into();
        assert_eq!(code, Code::Internal);
        assert!(detail.ends_with("a.json\": it has version 2, which only a later release reads"));
    }
}
