//! JSON records by id.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::atomic::{DRAFT_PREFIX, create_private_folder, sync_folder, write_atomically};
use crate::json;

/// The [JSON records](json) of one kind, each in a file `ID.json`. The caller checks that an id
/// is safe as a file's name.
#[derive(Clone, Debug)]
pub struct RecordStore {
    folder: PathBuf,
}

/// A failed call on a [`RecordStore`].
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}: {cause}")]
pub struct RecordStoreError {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl RecordStore {
    /// Opens the store in `folder`, which is created if need be.
    pub fn open(folder: PathBuf) -> Result<Self, RecordStoreError> {
        create_private_folder(&folder).map_err(failed_to("create", &folder))?;
        Ok(Self { folder })
    }

    /// Reads every record, and deletes the drafts of interrupted writes. A record that can't be
    /// read is an error, so that nothing is silently forgotten.
    pub fn load<T: DeserializeOwned>(&self) -> Result<Vec<T>, RecordStoreError> {
        let mut records = Vec::new();
        for file in fs::read_dir(&self.folder).map_err(failed_to("list", &self.folder))? {
            let path = file.map_err(failed_to("list", &self.folder))?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(DRAFT_PREFIX) {
                let _ = fs::remove_file(path);
            } else if name.ends_with(".json") {
                let record = fs::read(&path).and_then(|bytes| json::decode(&bytes));
                records.push(record.map_err(failed_to("read", &path))?);
            }
        }
        Ok(records)
    }

    /// Creates or replaces the record `id`, atomically and durably.
    pub fn put(&self, id: &str, body: impl Serialize) -> Result<(), RecordStoreError> {
        let path = self.path(id);
        json::encode(body)
            .and_then(|bytes| write_atomically(&path, &bytes))
            .map_err(failed_to("write", &path))
    }

    /// Deletes the record `id` durably, if it exists.
    pub fn remove(&self, id: &str) -> Result<(), RecordStoreError> {
        let path = self.path(id);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed
                .and_then(|()| sync_folder(&self.folder))
                .map_err(failed_to("remove", &path)),
        }
    }

    fn path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }
}

fn failed_to(action: &'static str, path: &Path) -> impl Fn(io::Error) -> RecordStoreError {
    move |cause| RecordStoreError {
        action,
        path: path.to_owned(),
        cause,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, serde::Deserialize)]
    struct Count {
        count: u32,
    }

    #[test]
    fn records_are_replaced_and_removed() {
        let folder = tempfile::tempdir().unwrap();
        let store = RecordStore::open(folder.path().join("counts")).unwrap();
        for (id, count) in [("a", 1), ("b", 2), ("a", 3)] {
            store.put(id, Count { count }).unwrap();
        }
        store.remove("b").unwrap();
        store.remove("b").unwrap();
        assert_eq!(store.load::<Count>().unwrap(), [Count { count: 3 }]);
    }

    #[test]
    fn drafts_are_deleted_and_a_later_version_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let store = RecordStore::open(folder.path().into()).unwrap();
        fs::write(folder.path().join(".draft-1"), "{").unwrap();
        assert_eq!(store.load::<Count>().unwrap(), []);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        fs::write(store.path("a"), r#"{"version": 2}"#).unwrap();
        let error = store.load::<Count>().unwrap_err().to_string();
        assert!(error.ends_with("a.json\": it has version 2, which only a later release reads"));
    }
}
