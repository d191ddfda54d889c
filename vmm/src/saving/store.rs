//! Saved sandboxes, by name.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use spacelet_error::{During, Error, Result};

use super::folder::{Folder, create_private};
use super::loading::{Families, Loader};
use super::manifest::{self, Manifest};
use super::{Heritage, Origin};
use crate::Jail;
use crate::home::Home;
use crate::util::check_name;

/// A folder of sandboxes that [`pause`](crate::Sandbox::pause) or
/// [`save`](crate::Sandbox::save) wrote, each under a name.
///
/// A name has 1 to 128 ASCII letters, digits, `-`, `_` or `.`, and starts with a letter or digit.
/// A saved sandbox holds all that it needs, so it outlasts the process, the cache and the release
/// that made it. Any number of processes may use one store. It is cheap to clone, and sandboxes
/// that come from one store and one template share a helper process. Its methods block.
#[derive(Debug, Clone)]
pub struct Store {
    folder: Arc<Path>,
    home: Option<Arc<Path>>,
    jail: Jail,
    families: Arc<Families>,
}

/// What is known of a saved sandbox without starting it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Saved {
    /// The [id](crate::Sandbox::id) that it had.
    pub sandbox_id: String,
    /// When it was saved.
    pub saved_at: SystemTime,
    /// Its number of vCPUs.
    pub cpus: u8,
    /// The size of its memory in bytes.
    pub memory: u64,
    /// The size of its writable disk in bytes.
    pub disk: u64,
    /// The bytes of its changes to memory and disk. Relatives in the store share some of them.
    pub changed_bytes: u64,
    /// Those bytes by the file that holds them. Saved sandboxes that name the same file share it.
    pub changed_files: BTreeMap<String, u64>,
}

impl Store {
    /// Opens the store in `folder`, which is made if need be.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let open = |folder: &Path| -> io::Result<_> {
            let folder = path::absolute(folder)?;
            create_private(&folder)?;
            Folder::sweep_store(&folder);
            Ok(folder)
        };
        let folder = folder.as_ref();
        let folder = open(folder).during(format_args!("open the store {folder:?}"))?;
        Ok(Self {
            folder: folder.into(),
            home: None,
            jail: Jail::default(),
            families: Arc::default(),
        })
    }

    /// As [`TemplateBuilder::home`](crate::TemplateBuilder::home), for the sandboxes that it starts.
    #[must_use]
    pub fn home(mut self, folder: impl Into<PathBuf>) -> Self {
        self.home = Some(folder.into().into());
        self
    }

    /// As [`TemplateBuilder::jail`](crate::TemplateBuilder::jail), for the sandboxes that it starts.
    #[must_use]
    pub fn jail(mut self, jail: Jail) -> Self {
        self.jail = jail;
        self
    }

    /// The names of its sandboxes, in order.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(&self.folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.during(format_args!("list the store {:?}", self.folder))?;
        let mut names: Vec<_> = (entries.into_iter())
            .filter(|entry| entry.path().join(manifest::FILE).exists())
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| self.path(name).is_ok())
            .collect();
        names.sort();
        Ok(names)
    }

    /// Describes the sandbox saved as `name`. It needs no KVM.
    pub fn inspect(&self, name: &str) -> Result<Saved> {
        let manifest = self.manifest(name)?;
        Ok(Saved {
            saved_at: SystemTime::UNIX_EPOCH + Duration::from_millis(manifest.unix_millis),
            cpus: manifest.base.cpus,
            memory: manifest.base.memory_size,
            disk: manifest.base.blank.length,
            changed_bytes: (manifest.layers()).fold(0, |sum, it| sum.saturating_add(it.size)),
            changed_files: manifest
                .layers()
                .map(|layer| (layer.part.name.clone(), layer.size))
                .collect(),
            sandbox_id: manifest.sandbox_id,
        })
    }

    /// Deletes the sandbox saved as `name`. Sandboxes and templates that came from it go on.
    pub fn remove(&self, name: &str) -> Result<()> {
        let removed = Folder::for_changing(self.path(name)?).and_then(|folder| folder.remove());
        found(name, "remove", removed)
    }

    /// What continues the sandbox saved as `name`, and the id that it had.
    pub(crate) fn load(&self, name: &str) -> Result<(Origin, String)> {
        let loader = self.loader(name)?;
        let origin = loader.restoring(&self.families).map_err(naming(name))?;
        Ok((origin, loader.manifest.sandbox_id))
    }

    /// What boots a new sandbox on the disk of the one saved as `name`.
    pub(crate) fn load_disk(&self, name: &str) -> Result<Origin> {
        self.loader(name)?.booting().map_err(naming(name))
    }

    /// Makes the copy in `origin` the sandbox saved as `name`, or else changes nothing.
    pub(crate) fn put(&self, name: &str, sandbox_id: &str, origin: &Origin) -> Result<()> {
        let manifest = self.put_files(name, sandbox_id, &origin.heritage)?;
        self.families.offer(&manifest.base, origin);
        Ok(())
    }

    /// As [`put`](Self::put), for a disk with no state.
    pub(crate) fn put_disk(&self, name: &str, sandbox_id: &str, disk: &Heritage) -> Result<()> {
        self.put_files(name, sandbox_id, disk).map(drop)
    }

    fn put_files(&self, name: &str, sandbox_id: &str, heritage: &Heritage) -> Result<Manifest> {
        let path = self.path(name)?;
        let put = || -> io::Result<Manifest> {
            let manifest = Manifest::of(sandbox_id, heritage)?;
            Folder::for_saving(path)?.save(&manifest, heritage.parts())?;
            Ok(manifest)
        };
        let folder = &self.folder;
        put().during(format_args!("save the sandbox as {name:?} in {folder:?}"))
    }

    /// The folder for `name`, if that is a name.
    pub(crate) fn path(&self, name: &str) -> Result<PathBuf> {
        check_name(name).map(|()| self.folder.join(name))
    }

    fn manifest(&self, name: &str) -> Result<Manifest> {
        let bytes = found(
            name,
            "read",
            fs::read(self.path(name)?.join(manifest::FILE)),
        )?;
        Manifest::decode(&bytes).map_err(|problem| naming(name)(problem.into()))
    }

    fn loader(&self, name: &str) -> Result<Loader> {
        Ok(Loader {
            folder: found(name, "open", Folder::for_reading(self.path(name)?))?,
            manifest: self.manifest(name)?,
            home: self.home.as_deref().map_or_else(Home::from_env, Home::at)?,
            jail: self.jail.clone(),
        })
    }
}

fn found<T>(name: &str, verb: &str, result: io::Result<T>) -> Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::not_saved(name)),
        other => other.during(format_args!("{verb} the saved sandbox {name:?}")),
    }
}

/// Unlike a template's snapshot, a saved sandbox can't be taken again.
fn naming(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Snapshot(problem) => Error::saved(name, problem),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn store_with_golden() -> (tempfile::TempDir, Store) {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("old")).unwrap();
        let golden = include_bytes!("manifest-v1.golden");
        fs::write(folder.path().join("old/manifest"), golden).unwrap();
        let store = Store::open(folder.path()).unwrap();
        (folder, store)
    }

    #[test]
    fn names_are_checked_and_missing_things_are_named() {
        let (_folder, store) = store_with_golden();
        for name in ["", "..", ".x", "a/b", "-a", "é", "a\n", &"a".repeat(129)] {
            assert!(matches!(store.remove(name), Err(Error::Invalid { .. })));
        }
        assert_eq!(store.names().unwrap(), ["old"]);
        assert_eq!(store.inspect("old").unwrap().changed_bytes, 0xa000);
        assert_eq!(
            store.resume("old").unwrap_err().to_string(),
            "the saved sandbox \"old\" is damaged: its state-1.part file is truncated or altered"
        );
        store.remove("old").unwrap();
        assert!(matches!(store.remove("old"), Err(Error::NotSaved { .. })));
        assert!(matches!(store.resume("old"), Err(Error::NotSaved { .. })));
    }

    #[test]
    fn opening_deletes_only_our_own_long_abandoned_files() {
        let (folder, _) = store_with_golden();
        let files = [
            "old/root-1.part",
            "new/root-2.part",
            "lost/root-2.part",
            "yours/disk-image.iso.part",
            ".parts/root-1.part",
            ".parts/memory-3.part",
        ];
        let files = files.map(|name| folder.path().join(name));
        for file in &files {
            let parent = file.parent().unwrap();
            fs::create_dir_all(parent).unwrap();
            fs::write(file, "x").unwrap();
            if !parent.ends_with("new") {
                (File::open(parent)
                    .unwrap()
                    .set_modified(SystemTime::UNIX_EPOCH))
                .unwrap();
            }
        }
        Store::open(folder.path()).unwrap();
        assert_eq!(
            files.map(|file| file.exists()),
            [true, true, false, true, true, false]
        );
        assert!(!folder.path().join("lost").exists());
    }
}
