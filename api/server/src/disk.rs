//! The server's stored files: JSON with a version and a checksum, written whole.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{Code, Result};

const VERSION: u32 = 1;
const DRAFT: &str = ".draft-";

/// A folder with one file for each thing of a kind, named by its id.
#[derive(Clone)]
pub struct Shelf(PathBuf);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

pub fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

pub fn encode(body: impl Serialize) -> io::Result<Vec<u8>> {
    let version = VERSION;
    let mut bytes = serde_json::to_vec_pretty(&Versioned { version, body })?;
    bytes.truncate(bytes.len() - b"\n}".len());
    bytes.extend(ending(&bytes).bytes());
    Ok(bytes)
}

/// The last field, which holds the checksum of all before it.
fn ending(start: &[u8]) -> String {
    format!(",\n  \"crc32\": \"{:08x}\"\n}}\n", crc32fast::hash(start))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let (start, end) = bytes.split_at(bytes.len().saturating_sub(ending(&[]).len()));
    match serde_json::from_slice::<Versioned<()>>(bytes)?.version {
        VERSION if end == ending(start).as_bytes() => Ok(serde_json::from_slice(bytes)?),
        VERSION => Err(io::Error::other(
            "it is altered or damaged; restore it from a backup, or delete it",
        )),
        later => Err(io::Error::other(format!(
            "it has version {later}, which only a later release reads"
        ))),
    }
}

impl Shelf {
    pub fn open(folder: PathBuf) -> Result<Self> {
        create_private(&folder).map_err(failed("create", &folder))?;
        Ok(Self(folder))
    }

    /// A file that can't be read is an error, so that nothing is silently forgotten.
    pub fn load<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(&self.0).map_err(failed("list", &self.0))? {
            let entry = entry.map_err(failed("list", &self.0))?;
            let (name, path) = (entry.file_name(), entry.path());
            if name.as_encoded_bytes().starts_with(DRAFT.as_bytes()) {
                _ = fs::remove_file(path);
            } else if name.as_encoded_bytes().ends_with(b".json") {
                let read = fs::read(&path).and_then(|bytes| decode(&bytes));
                all.push(read.map_err(failed("read", &path))?);
            }
        }
        Ok(all)
    }

    pub fn put_now(&self, id: &str, body: impl Serialize) -> Result<()> {
        let path = self.path(id);
        let write = || {
            let mut draft = tempfile::Builder::new()
                .prefix(DRAFT)
                .tempfile_in(&self.0)?;
            draft.write_all(&encode(body)?)?;
            draft.as_file().sync_all()?;
            draft.persist(&path)?;
            File::open(&self.0)?.sync_all()
        };
        write().map_err(failed("write", &path))
    }

    pub async fn put(&self, id: &str, body: impl Serialize + Send + 'static) -> Result<()> {
        let (shelf, id) = (self.clone(), id.to_owned());
        spawn_blocking(move || shelf.put_now(&id, body)).await?
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        let (folder, path) = (self.0.clone(), self.path(id));
        let remove = move || match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => (other.and_then(|()| File::open(folder)?.sync_all()))
                .map_err(failed("remove", &path)),
        };
        spawn_blocking(remove).await?
    }

    fn path(&self, id: &str) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }
}

fn failed(verb: &str, path: &Path) -> impl Fn(io::Error) -> super::Problem {
    move |error| Code::Internal.because(format_args!("cannot {verb} {path:?}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::KeyRecord;
    use crate::sharing::ShareRecord;
    use crate::{Record, Snapshot};

    fn assert_round_trip<T: Serialize + DeserializeOwned>(golden: &str) {
        let bytes = encode(decode::<T>(golden.as_bytes()).unwrap()).unwrap();
        assert_eq!(str::from_utf8(&bytes), Ok(golden));
    }

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        assert_round_trip::<KeyRecord>(include_str!("golden/key-v1.json"));
        assert_round_trip::<KeyRecord>(include_str!("golden/revoked-key-v1.json"));
        assert_round_trip::<ShareRecord>(include_str!("golden/share-v1.json"));
        assert_round_trip::<Record>(include_str!("golden/sandbox-v1.json"));
        assert_round_trip::<Snapshot>(include_str!("golden/snapshot-v1.json"));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        let whole = include_bytes!("golden/key-v1.json");
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(decode::<KeyRecord>(&flipped).is_err(), "bit {bit}");
            assert!(decode::<KeyRecord>(&whole[..bit / 8]).is_err());
        }
    }

    #[test]
    fn drafts_are_swept_and_a_later_version_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf::open(folder.path().into()).unwrap();
        fs::write(folder.path().join(".draft-1"), "{").unwrap();
        assert!(shelf.load::<KeyRecord>().unwrap().is_empty());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        fs::write(shelf.path("a"), r#"{"version": 2}"#).unwrap();
        let refusal = shelf.load::<KeyRecord>().unwrap_err().detail;
        assert!(refusal.ends_with("a.json\": it has version 2, which only a later release reads"));
    }
}
