//! Saved sandboxes, by name.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use spacelet_error::{During, Error, Result};
use spacelet_store::{BlobStore, create_private_folder};
use tracing::{debug, debug_span};

use super::loading::Loader;
use super::manifest::{LAYOUT, Manifest};
use super::zygote_cache::ZygoteCache;
use super::{SandboxSource, SnapshotChain};
use crate::home::Home;
use crate::util::check_name;
use crate::{CpuBaseline, Jail};

/// A folder of sandboxes that [`pause`](crate::Sandbox::pause) or
/// [`save`](crate::Sandbox::save) wrote, each under a name.
///
/// A name has 1 to 128 ASCII letters, digits, `-`, `_` or `.`, and starts with a letter or digit.
/// A saved sandbox holds all that it needs, so it outlives the process, the cache and the release
/// that made it. Any number of processes may use one store. It is cheap to clone, and sandboxes
/// that come from one store and one template share a helper process. Its methods block.
#[derive(Debug, Clone)]
pub struct Store {
    blobs: Arc<BlobStore>,
    home: Option<Arc<Path>>,
    jail: Jail,
    cpu_baseline: Option<CpuBaseline>,
    zygotes: Arc<ZygoteCache>,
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
    /// The bytes of its changes to memory and disk. Saved sandboxes with a common ancestor share
    /// some of them.
    pub changed_bytes: u64,
    /// Those bytes by the file that holds them. Saved sandboxes that name the same file share it.
    pub changed_files: BTreeMap<String, u64>,
}

impl Store {
    /// Opens the store in `folder`, which is made if need be.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let action = format_args!("open the store {folder:?}");
        let root = path::absolute(folder).during(action)?;
        // Saved memory holds whatever secrets the guest knew.
        create_private_folder(&root).during(action)?;
        let blobs = BlobStore::new(root, LAYOUT);
        blobs.sweep_abandoned();
        Ok(Self {
            blobs: Arc::new(blobs),
            home: None,
            jail: Jail::default(),
            cpu_baseline: None,
            zygotes: Arc::default(),
        })
    }

    /// As [`TemplateBuilder::home`](crate::TemplateBuilder::home), for the sandboxes that it
    /// starts.
    #[must_use]
    pub fn home(mut self, folder: impl Into<PathBuf>) -> Self {
        self.home = Some(folder.into().into());
        self
    }

    /// As [`TemplateBuilder::jail`](crate::TemplateBuilder::jail), for the sandboxes that it
    /// starts.
    #[must_use]
    pub fn jail(mut self, jail: Jail) -> Self {
        self.jail = jail;
        self
    }

    /// As [`TemplateBuilder::cpu_baseline`](crate::TemplateBuilder::cpu_baseline), for the sandboxes
    /// that it [recovers](Self::recover). Any other keeps the CPU that it booted with.
    #[must_use]
    pub fn cpu_baseline(mut self, baseline: Option<CpuBaseline>) -> Self {
        self.cpu_baseline = baseline;
        self
    }

    /// The files behind it, for copying saves to other storage and back.
    pub fn files(&self) -> &BlobStore {
        &self.blobs
    }

    /// Whether the file of this name has the private key of the proxy's certificate authority.
    pub fn is_secret_file(name: &str) -> bool {
        name.starts_with("authority-")
    }

    /// The names of its sandboxes, in order.
    pub fn names(&self) -> Result<Vec<String>> {
        let root = self.blobs.root();
        // `open` created the folder, so a missing folder is an error and not an empty store.
        let listed = root.read_dir().and_then(|_| self.blobs.names());
        let mut names = listed.during(format_args!("list the store {root:?}"))?;
        names.retain(|name| check_name(name).is_ok());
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
            changed_bytes: manifest
                .layers()
                .map(|layer| layer.size)
                .fold(0, u64::saturating_add),
            changed_files: manifest
                .layers()
                .map(|layer| (layer.part.name.clone(), layer.size))
                .collect(),
            sandbox_id: manifest.sandbox_id,
        })
    }

    /// Deletes the sandbox saved as `name`. Sandboxes and templates that came from it keep running.
    pub fn remove(&self, name: &str) -> Result<()> {
        check_name(name)?;
        debug!(name, "removing a saved sandbox");
        self.blobs.remove(name).map_err(io_error("remove", name))
    }

    /// A source that continues the sandbox saved as `name`, and the id that the sandbox had.
    pub(crate) fn load(&self, name: &str) -> Result<(SandboxSource, String)> {
        let _span = debug_span!("resume", name).entered();
        let loader = self.loader(name)?;
        let source = loader
            .for_resume(&self.zygotes)
            .map_err(saved_error(name))?;
        debug!(
            sandbox = loader.manifest.sandbox_id,
            "loaded a saved sandbox"
        );
        Ok((source, loader.manifest.sandbox_id))
    }

    /// A source that boots a new sandbox on the disk of the sandbox saved as `name`.
    pub(crate) fn load_disk(&self, name: &str) -> Result<SandboxSource> {
        debug!(name, "loading a saved sandbox's disk");
        self.loader(name)?
            .for_boot(self.cpu_baseline)
            .map_err(saved_error(name))
    }

    /// Saves the capture in `source` as `name`, or else changes nothing.
    pub(crate) fn put(&self, name: &str, sandbox_id: &str, source: &SandboxSource) -> Result<()> {
        let manifest = self.put_files(name, sandbox_id, &source.chain)?;
        self.zygotes.offer(&manifest.base, source);
        Ok(())
    }

    /// As [`put`](Self::put), for a disk with no state.
    pub(crate) fn put_disk(
        &self,
        name: &str,
        sandbox_id: &str,
        disk: &SnapshotChain,
    ) -> Result<()> {
        self.put_files(name, sandbox_id, disk).map(drop)
    }

    fn put_files(&self, name: &str, sandbox_id: &str, chain: &SnapshotChain) -> Result<Manifest> {
        check_name(name)?;
        let _span = debug_span!("save", name, sandbox = sandbox_id).entered();
        let root = self.blobs.root();
        let action = format_args!("save the sandbox as {name:?} in {root:?}");
        let manifest = Manifest::of(sandbox_id, chain).during(action)?;
        let bytes = manifest.encode().during(action)?;
        self.blobs.put(name, &bytes, chain.parts()).during(action)?;
        debug!(layers = manifest.layers().count(), "saved a sandbox");
        Ok(manifest)
    }

    /// The folder of the sandbox saved as `name`. Fails if the name is invalid.
    pub(crate) fn path(&self, name: &str) -> Result<PathBuf> {
        check_name(name)?;
        Ok(self.blobs.root().join(name))
    }

    fn manifest(&self, name: &str) -> Result<Manifest> {
        check_name(name)?;
        let bytes = self.blobs.manifest(name).map_err(io_error("read", name))?;
        Manifest::decode(&bytes).map_err(|problem| Error::saved(name, problem))
    }

    fn loader(&self, name: &str) -> Result<Loader> {
        let folder = self.path(name)?;
        // The lock comes first, so that the manifest and the parts belong together.
        let entry = self.blobs.read(name).map_err(io_error("open", name))?;
        let manifest = self.manifest(name)?;
        if manifest.architecture != ARCH {
            let problem = format!(
                "is for {:?}, and this machine is {ARCH}",
                manifest.architecture
            );
            return Err(Error::invalid(
                format!("the saved sandbox {name:?}"),
                problem,
            ));
        }
        Ok(Loader {
            entry,
            folder,
            manifest,
            home: Home::at_or_default(self.home.as_deref())?,
            jail: self.jail.clone(),
        })
    }
}

fn io_error(verb: &str, name: &str) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::NotFound => Error::not_saved(name),
        _ => Error::io(format!("{verb} the saved sandbox {name:?}"), error),
    }
}

/// Replaces [`Error::Snapshot`], whose advice to take the snapshot again doesn't fit a saved
/// sandbox.
fn saved_error(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Snapshot(problem) => Error::saved(name, problem),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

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
    fn a_save_from_another_architecture_is_listed_but_not_started() {
        let (folder, store) = store_with_golden();
        let mut manifest = store.manifest("old").unwrap();
        manifest.architecture = "aarch64".into();
        fs::write(
            folder.path().join("old/manifest"),
            manifest.encode().unwrap(),
        )
        .unwrap();
        assert_eq!(store.inspect("old").unwrap().cpus, 2);
        for error in [store.resume("old"), store.recover("old")].map(Result::unwrap_err) {
            assert!(error.to_string().contains("is for \"aarch64\""), "{error}");
        }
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
                File::open(parent)
                    .unwrap()
                    .set_modified(SystemTime::UNIX_EPOCH)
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
