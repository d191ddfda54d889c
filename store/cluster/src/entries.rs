//! Copies the entries of a [`BlobStore`], such as saves and templates, to and from the cluster.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use spacelet_store::{Blob, BlobInfo, BlobStore, Envelope};

use crate::cache::Cache;
use crate::error::blocking;
use crate::{Blobs, Error, Folder, NamedLocks, Result};

const ENVELOPE: Envelope = Envelope {
    file: "manifest",
    magic: *b"SPLTENTR",
    version: 1,
};

/// The manifest of an entry's [`Folder`]. A stored format: its fields must not change.
#[derive(Serialize, Deserialize)]
struct StoredEntry {
    /// Of the machine that wrote it, as Rust names it.
    architecture: String,
    manifest: Vec<u8>,
    files: Vec<BlobInfo>,
    /// The names and contents of the files that stay out of the bucket.
    secrets: Vec<(String, Vec<u8>)>,
}

/// The bucket, with a bounded cache of its files on this machine.
pub struct EntryCopier {
    blobs: Arc<Blobs>,
    cache: Arc<Cache>,
    downloads: NamedLocks,
}

impl EntryCopier {
    /// The cache should be on the same file system as the stores.
    pub fn new(blobs: Arc<Blobs>, cache_folder: PathBuf) -> Result<Self> {
        Ok(Self {
            blobs,
            cache: Cache::open(cache_folder)?.into(),
            downloads: NamedLocks::default(),
        })
    }

    /// Uploads the files of the entry `name` that the bucket lacks, and fills in `folder`.
    ///
    /// `charge` says what a file counts against the key. A file for which it returns `None` is a small
    /// secret, which goes into the database instead.
    pub async fn upload(
        &self,
        store: &BlobStore,
        name: &str,
        (folder_name, key): (String, &str),
        charge: impl Fn(&BlobInfo) -> Option<u64>,
    ) -> Result<Folder> {
        let store = store.clone();
        let name = name.to_owned();
        let (manifest, blobs) = blocking(move || {
            let (manifest, blobs) = store.open_all(&name)?;
            let with_info = |blob: Blob| Ok((blob.info()?, blob));
            let blobs = blobs.into_iter().map(with_info);
            Ok((manifest, blobs.collect::<io::Result<Vec<_>>>()?))
        })
        .await?;
        let mut entry = StoredEntry {
            architecture: ARCH.into(),
            manifest,
            files: Vec::new(),
            secrets: Vec::new(),
        };
        let mut files = BTreeMap::new();
        let mut uploads = Vec::new();
        for (info, blob) in blobs {
            let Some(bytes) = charge(&info) else {
                let mut contents = vec![0; info.length as usize];
                blob.file().read_exact_at(&mut contents, 0)?;
                entry.secrets.push((info.name, contents));
                continue;
            };
            files.insert(file_id(&info), bytes);
            uploads.push(self.upload_file(file_id(&info), blob));
            entry.files.push(info);
        }
        try_join_all(uploads).await?;
        Ok(Folder {
            name: folder_name,
            key: key.into(),
            manifest: ENVELOPE.encode(&entry)?,
            files,
        })
    }

    /// Makes the folder `folder_name` the entry `name`. Returns false if there is no such folder.
    pub async fn download(&self, folder_name: &str, store: &BlobStore, name: &str) -> Result<bool> {
        let Some(bytes) = self.blobs.database.manifest(folder_name).await? else {
            return Ok(false);
        };
        let unusable = |cause: String| Error::Damaged(format!("cannot use {folder_name}: {cause}"));
        let entry: StoredEntry = ENVELOPE
            .decode(&bytes)
            .map_err(|error| unusable(error.to_string()))?;
        if entry.architecture != ARCH {
            let architecture = entry.architecture;
            return Err(unusable(format!(
                "it is for {architecture}, and this is {ARCH}"
            )));
        }
        let mut blobs = try_join_all(entry.files.into_iter().map(|info| self.fetch(info))).await?;
        let store = store.clone();
        let name = name.to_owned();
        let cache = self.cache.clone();
        blocking(move || {
            let mut drafts = Vec::new();
            for (name, contents) in entry.secrets {
                let mut draft = cache.draft()?;
                draft.write_all(&contents)?;
                blobs.push(Blob::temporary(name, draft.reopen()?));
                drafts.push(draft);
            }
            store.put(&name, &entry.manifest, &blobs)?;
            Ok(true)
        })
        .await
    }

    /// Deletes the cache's least recently used files beyond `max_bytes`. Returns whether there were any.
    pub async fn trim_cache(&self, max_bytes: u64) -> Result<bool> {
        let cache = self.cache.clone();
        blocking(move || Ok(cache.trim(max_bytes)?)).await
    }

    async fn upload_file(&self, id: String, blob: Blob) -> Result<()> {
        self.blobs.upload_as(&id, blob.file().try_clone()?).await?;
        let cache = self.cache.clone();
        blocking(move || {
            cache.keep(&id, blob.file());
            Ok(())
        })
        .await
    }

    async fn fetch(&self, info: BlobInfo) -> Result<Blob> {
        let id = file_id(&info);
        let sum = info.checksum;
        let _guard = self.downloads.lock(&id).await;
        let cache = self.cache.clone();
        let cached_id = id.clone();
        let file = match blocking(move || Ok(cache.get(&cached_id, sum)?)).await? {
            Some(file) => file,
            None => {
                tracing::debug!(file = id, "downloading");
                let draft = self.cache.draft()?;
                let into = draft.as_file().try_clone()?;
                self.blobs.download(&id, info.length, into).await?;
                let cache = self.cache.clone();
                blocking(move || Ok(cache.add(&id, draft, sum)?)).await?
            }
        };
        Ok(Blob::durable(info.name, file, Some(sum)))
    }
}

/// Equal names mean equal contents. The checksum keeps a damaged copy from taking a good one's place.
fn file_id(info: &BlobInfo) -> String {
    format!("{}.{:08x}", info.name, info.checksum)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let entry = StoredEntry {
            architecture: "x86_64".into(),
            manifest: b"m".into(),
            files: vec![BlobInfo {
                name: "f".into(),
                length: 2,
                checksum: 3,
            }],
            secrets: vec![("s".into(), b"k".into())],
        };
        let bytes = ENVELOPE.encode(&entry).unwrap();
        assert_eq!(bytes[..12], *b"SPLTENTR\x01\0\0\0");
        assert_eq!(
            bytes[16..],
            *b"\x06x86_64\x01m\x01\x01f\x02\x03\x01\x01s\x01k"
        );
    }
}
