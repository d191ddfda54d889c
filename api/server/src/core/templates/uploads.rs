//! Archives that clients send ahead of a build. Each key has its own, under names that it chooses.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use spacelet_store::create_private_folder;

use super::owned::check_name;
use crate::core::disk_ledger::DiskLedger;
use crate::core::keys::Key;
use crate::sync::lock;
use crate::{Code, Problem, Result, secret};

const MAX_BYTES: u64 = 8 << 30;
const MAX_FOR_EACH_KEY: usize = 10_000;
const MAX_UNUSED: Duration = Duration::from_secs(6 * 3600);

pub struct Uploads {
    folder: PathBuf,
    ledger: Arc<DiskLedger>,
    /// By the id of the key, and then by name.
    by_key: Mutex<HashMap<String, HashMap<String, Upload>>>,
}

struct Upload {
    /// Lets a client without the key send the archive.
    token: String,
    last_used: Instant,
}

impl Uploads {
    /// Deletes the archives of an earlier run of the server.
    pub(super) fn open(data_folder: &Path, ledger: Arc<DiskLedger>) -> Result<Arc<Self>> {
        let folder = data_folder.join("uploads");
        match fs::remove_dir_all(&folder) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(Problem::cannot_store_build(error));
            }
            _ => {}
        }
        Ok(Arc::new(Self {
            folder,
            ledger,
            by_key: Mutex::default(),
        }))
    }

    /// The folder that holds the key's archives, each under its name.
    pub fn folder_of(&self, key_id: &str) -> PathBuf {
        self.folder.join(key_id)
    }

    /// Whether the archive is here. If so, it is kept for six more hours.
    pub fn keep(&self, key: &Key, name: &str) -> bool {
        let mut by_key = lock(&self.by_key);
        let Some(upload) = by_key.get_mut(key.id()).and_then(|own| own.get_mut(name)) else {
            return false;
        };
        upload.last_used = Instant::now();
        self.folder_of(key.id()).join(name).exists()
    }

    /// The token with which the archive `name` can be sent.
    pub fn token(&self, key: &Key, name: &str) -> Result<String> {
        check_name("hash", name)?;
        let mut by_key = lock(&self.by_key);
        let own = by_key.entry(key.id().into()).or_default();
        if let Some(upload) = own.get(name) {
            return Ok(upload.token.clone());
        }
        if own.len() == MAX_FOR_EACH_KEY {
            return Err(Code::Busy.because(format!(
                "this key has sent {MAX_FOR_EACH_KEY} archives lately"
            )));
        }
        let token = secret::random::<24>()?;
        let upload = Upload {
            token: token.clone(),
            last_used: Instant::now(),
        };
        own.insert(name.into(), upload);
        Ok(token)
    }

    /// Stores an archive whole, or not at all. This blocks.
    pub fn receive(
        &self,
        key: &Key,
        name: &str,
        token: &str,
        chunks: impl Iterator<Item = Result<impl AsRef<[u8]>>>,
    ) -> Result<()> {
        let expected = lock(&self.by_key)
            .get(key.id())
            .and_then(|own| Some(own.get(name)?.token.clone()));
        if !expected.is_some_and(|expected| secret::equal(&expected, token)) {
            return Err(Code::Unauthorized.because("the upload's address is wrong, or has expired"));
        }
        let folder = self.folder_of(key.id());
        let mut draft = create_private_folder(&folder)
            .and_then(|()| tempfile::NamedTempFile::new_in(&folder))
            .map_err(Problem::cannot_store_build)?;
        let draft_name = format!("draft {}", secret::random::<8>()?);
        let _counted = scopeguard::guard((), |()| {
            self.ledger.set_save(key.id(), &draft_name, BTreeMap::new())
        });
        let quota = key.profile.settings.disk.map(|size| size.0);
        let mut size = 0;
        for chunk in chunks {
            let chunk = chunk?;
            let bytes = chunk.as_ref();
            size += bytes.len() as u64;
            if size > MAX_BYTES {
                return Err(Code::TooLarge.because("the archive is over 8 GiB"));
            }
            self.ledger
                .try_grow(key.id(), quota, &draft_name, bytes.len() as u64)?;
            draft
                .write_all(bytes)
                .map_err(Problem::cannot_store_build)?;
        }
        draft
            .persist(folder.join(name))
            .map_err(|failure| Problem::cannot_store_build(failure.error))?;
        self.ledger.set_save(
            key.id(),
            &ledger_name(name),
            [(draft_name.clone(), size)].into(),
        );
        Ok(())
    }

    /// Deletes the archives that were not used lately, apart from those of the keys that `is_building`.
    pub(super) fn expire(&self, is_building: impl Fn(&str) -> bool) {
        lock(&self.by_key).retain(|key_id, own| {
            if !is_building(key_id) {
                for (name, _) in own.extract_if(|_, upload| upload.last_used.elapsed() > MAX_UNUSED)
                {
                    self.delete(key_id, &name);
                }
            }
            !own.is_empty()
        });
    }

    pub fn remove_all(&self, key: &Key) {
        let own = lock(&self.by_key).remove(key.id()).unwrap_or_default();
        own.keys().for_each(|name| self.delete(key.id(), name));
    }

    fn delete(&self, key_id: &str, name: &str) {
        _ = fs::remove_file(self.folder_of(key_id).join(name));
        self.ledger
            .set_save(key_id, &ledger_name(name), BTreeMap::new());
    }
}

fn ledger_name(name: &str) -> String {
    format!("upload {name}")
}
