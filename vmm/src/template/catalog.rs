//! Finds templates by name, and stores users' templates. Each of those is a manifest and a root
//! disk.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use spacelet_error::{During, Error, Result, SnapshotProblem};
use spacelet_image::cache::Progress;
use spacelet_protocol::Settings;
use spacelet_store::{Blob, BlobStore, MANIFEST};
use tracing::debug;

use super::manifest::{IDENTITY, LAYOUT};
use super::{BUILT_IN_TEMPLATES, RootDisk, RootDiskInfo, TemplateManifest, built_in_recipe};
use crate::home::Home;
use crate::util::{check_name, random_bytes};

/// The templates that have been [built](crate::TemplateBuilder::build). Any number of processes
/// may share them.
#[derive(Debug, Clone)]
pub struct Templates {
    pub(crate) home: Home,
    pub(super) store: BlobStore,
}

/// A template in a list.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TemplateInfo {
    /// The name that opens it.
    pub name: String,
    /// What it was built from. `None` if it is built in, or has a problem.
    pub source: Option<String>,
    /// When it was built. `None` if it is built in, or has a problem.
    pub built_at: Option<SystemTime>,
    /// The size of its root disk, if that exists.
    pub bytes: Option<u64>,
    /// Why its description can't be read.
    pub problem: Option<SnapshotProblem>,
}

impl Templates {
    /// The templates in `$SPACELET_HOME` or the XDG folders.
    pub fn open() -> Result<Self> {
        Home::from_env().map(Self::new)
    }

    /// The templates in the state folder that [`home`](crate::TemplateBuilder::home) names.
    pub fn at(home: impl AsRef<Path>) -> Result<Self> {
        Home::at(home.as_ref()).map(Self::new)
    }

    pub(super) fn new(home: Home) -> Self {
        Self {
            store: BlobStore::new(home.templates(), LAYOUT),
            home,
        }
    }

    /// All templates, including the built-in ones, sorted by name.
    pub fn list(&self) -> Result<Vec<TemplateInfo>> {
        self.names()?
            .into_iter()
            .map(|name| self.describe(name))
            .collect()
    }

    fn describe(&self, name: String) -> Result<TemplateInfo> {
        let (manifest, problem) = match self.manifest(&name) {
            Err(Error::Template { problem, .. }) => (None, Some(problem)),
            manifest => (manifest?, None),
        };
        let disk = match &manifest {
            Some(manifest) => Some(self.disk_info(&name, manifest)),
            None => self.built_in_disk_info(&name),
        };
        let built_at = manifest.as_ref().and_then(|manifest| {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(manifest.unix_seconds))
        });
        Ok(TemplateInfo {
            name,
            bytes: disk.and_then(|disk| Some(disk.path.metadata().ok()?.len())),
            built_at,
            source: manifest.map(|manifest| manifest.source),
            problem,
        })
    }

    /// Deletes the template `name`. Its sandboxes keep working, whether running or saved, and so do
    /// the templates that were built from it. Its cached files stay until [`prune`](Self::prune).
    pub fn remove(&self, name: &str) -> Result<()> {
        self.check_exists(name)?;
        if !self.is_user_template(name) {
            let problem = "is built in, and can't be removed";
            return Err(Error::invalid(format!("the template {name:?}"), problem));
        }
        debug!(name, "removing a template");
        self.store
            .remove(name)
            .during(format_args!("remove {:?}", self.folder(name)))
    }

    /// A value that changes whenever the user's template `name` is rebuilt. `None` if there is
    /// none.
    pub fn revision(&self, name: &str) -> Option<String> {
        match self.manifest(name) {
            Ok(manifest) => Some(manifest?.id),
            // A damaged template exists too, and opening it says what is wrong.
            Err(_) => Some(String::new()),
        }
    }

    /// The path of the root disk of the template `name`. A built-in one is built if it is missing.
    pub fn root_disk(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        let (root, _) = self.root(name, progress)?;
        Ok(root.info.path)
    }

    /// An id that distinguishes the user's template `name` from others that have had that name, if
    /// an id has been [assigned](Self::assign_identity). A rebuild keeps it, and a removal doesn't.
    pub fn identity(&self, name: &str) -> Option<String> {
        check_name(name).ok()?;
        self.store.attachment(name, IDENTITY)
    }

    /// The [identity](Self::identity) of the template `name`, which is given one if it has none.
    pub fn assign_identity(&self, name: &str) -> Result<String> {
        self.check_exists(name)?;
        let identity = format!("{:032x}", u128::from_ne_bytes(random_bytes()?));
        let attached = self.store.attach(name, IDENTITY, identity);
        if attached.is_err() {
            // The template may have been removed meanwhile, which is the better explanation.
            self.check_exists(name)?;
        }
        attached.during(format_args!("write in {:?}", self.folder(name)))
    }

    pub(crate) fn is_user_template(&self, name: &str) -> bool {
        check_name(name).is_ok() && self.store.contains(name)
    }

    pub(crate) fn check_exists(&self, name: &str) -> Result<()> {
        if built_in_recipe(name).is_some() || self.is_user_template(name) {
            Ok(())
        } else {
            Err(self.unknown(name))
        }
    }

    /// `None` unless the user has built a template of this name.
    fn manifest(&self, name: &str) -> Result<Option<TemplateManifest>> {
        if check_name(name).is_err() {
            return Ok(None);
        }
        let bytes = match self.store.manifest(name) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            read => read.during(format_args!("read {:?}", self.folder(name).join(MANIFEST)))?,
        };
        TemplateManifest::decode(&bytes)
            .map(Some)
            .map_err(|problem| Error::template(name, problem))
    }

    /// Opens and verifies a root disk. A user's template hides a built-in template of the same
    /// name.
    pub(crate) fn root(
        &self,
        name: &str,
        progress: &dyn Fn(Progress),
    ) -> Result<(RootDisk, Settings)> {
        while let Some(manifest) = self.manifest(name)? {
            let info = self.disk_info(name, &manifest);
            let disk_name = manifest.disk_name();
            match self
                .store
                .open_unlocked(name, &disk_name, manifest.checksum)
            {
                Ok(Some(file)) => return Ok((RootDisk { info, file }, manifest.settings())),
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(error).during(format_args!("open {:?}", info.path));
                }
                // The template has just been rebuilt or removed. Reading the manifest under the
                // entry's lock would not rule that out: no lock reaches from the emulated host to
                // the machine outside.
                _ if self.manifest(name)?.as_ref() != Some(&manifest) => {}
                _ => return Err(Error::template(name, SnapshotProblem::Damaged(disk_name))),
            }
        }
        self.built_in_root(name, progress)
    }

    pub(crate) fn built_in_root(
        &self,
        name: &str,
        progress: &dyn Fn(Progress),
    ) -> Result<(RootDisk, Settings)> {
        let recipe = built_in_recipe(name).ok_or_else(|| self.unknown(name))?;
        let entry = self.home.cache().build(recipe, progress)?;
        Ok((RootDiskInfo::in_entry(&entry).open()?, Settings::default()))
    }

    /// Stores `manifest` and the cached disk at `disk` as the template `name`, or else changes
    /// nothing.
    pub(crate) fn publish(
        &self,
        name: &str,
        manifest: &TemplateManifest,
        disk: &Path,
    ) -> Result<()> {
        debug!(name, disk = manifest.id, "storing a template");
        let folder = self.folder(name);
        let action = format_args!("store the template in {folder:?}");
        let file = File::open(disk).during(action)?;
        let blob = Blob::durable(manifest.disk_name(), file, Some(manifest.checksum));
        let bytes = manifest.encode().during(action)?;
        self.store.put(name, &bytes, [&blob]).during(action)
    }

    /// The ids of the root disks that are in use.
    pub(super) fn root_ids(&self) -> Result<Vec<String>> {
        let names = self.names()?;
        let user_ids = names
            .iter()
            .filter_map(|name| Some(self.manifest(name).ok()??.id));
        let built_in_ids = BUILT_IN_TEMPLATES
            .iter()
            .filter_map(|(name, _)| Some(self.built_in_disk_info(name)?.id));
        Ok(user_ids.chain(built_in_ids).collect())
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.store.root().join(name)
    }

    fn disk_info(&self, name: &str, manifest: &TemplateManifest) -> RootDiskInfo {
        RootDiskInfo {
            path: self.folder(name).join(manifest.disk_name()),
            id: manifest.id.clone(),
            checksum: Some(manifest.checksum),
        }
    }

    fn built_in_disk_info(&self, name: &str) -> Option<RootDiskInfo> {
        let entry = self.home.cache().find(&built_in_recipe(name)?.key())?;
        Some(RootDiskInfo::in_entry(&entry))
    }

    fn names(&self) -> Result<Vec<String>> {
        let mut names = self
            .store
            .names()
            .during(format_args!("list {:?}", self.store.root()))?;
        names.retain(|name| check_name(name).is_ok());
        names.extend(BUILT_IN_TEMPLATES.map(|(name, _)| name.to_owned()));
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn unknown(&self, name: &str) -> Error {
        match self.names() {
            Ok(known) => Error::unknown_template(name, known),
            Err(error) => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use spacelet_store::checksum;

    use super::*;

    /// Stores the template "app", with a disk that holds its own `id`. Returns the disk's source.
    fn publish(templates: &Templates, id: &str) -> PathBuf {
        let disk = templates.home.folder().join(id);
        fs::write(&disk, id).unwrap();
        let manifest = TemplateManifest {
            id: id.into(),
            checksum: checksum::seal(&File::open(&disk).unwrap()).unwrap(),
            source: "base".into(),
            unix_seconds: 0,
            settings: Settings::default().to_file(),
        };
        templates.publish("app", &manifest, &disk).unwrap();
        disk
    }

    fn file_names(templates: &Templates) -> Vec<String> {
        let files = fs::read_dir(templates.folder("app")).unwrap();
        let mut names: Vec<_> = files
            .map(|file| file.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    #[test]
    fn a_rebuild_links_the_new_disk_and_keeps_the_identity_until_removal() {
        let home = tempfile::tempdir().unwrap();
        let templates = Templates::at(&home).unwrap();
        publish(&templates, "aa");
        let identity = templates.assign_identity("app").unwrap();
        let source = publish(&templates, "bb");
        assert_eq!(
            file_names(&templates),
            ["identity", "manifest", "root-bb.squashfs"]
        );
        assert_eq!(templates.assign_identity("app").unwrap(), identity);
        let stored = templates.root_disk("app", &|_| {}).unwrap();
        assert_eq!(
            stored.metadata().unwrap().ino(),
            source.metadata().unwrap().ino()
        );

        templates.remove("app").unwrap();
        assert!(!templates.folder("app").exists());
        assert!(matches!(
            templates.assign_identity("app"),
            Err(Error::UnknownTemplate { .. })
        ));
    }

    #[test]
    fn damage_is_named_and_pruning_deletes_only_leftovers() {
        let home = tempfile::tempdir().unwrap();
        let templates = Templates::at(&home).unwrap();
        fs::write(publish(&templates, "aa"), "damaged").unwrap();
        assert_eq!(
            templates.root_disk("app", &|_| {}).unwrap_err().to_string(),
            "the template \"app\" is damaged: its root-aa.squashfs file is truncated or altered; build it again"
        );
        let folder = templates.folder("app");
        for name in ["unfinished", "root-bb.squashfs", "notes"] {
            fs::write(folder.join(name), "").unwrap();
        }
        templates.prune().unwrap();
        assert_eq!(
            file_names(&templates),
            ["manifest", "notes", "root-aa.squashfs"]
        );

        // A later release may know which files this manifest names.
        fs::write(folder.join(MANIFEST), b"SPLTTMPL\x02\0\0\0").unwrap();
        templates.prune().unwrap();
        assert_eq!(
            file_names(&templates),
            ["manifest", "notes", "root-aa.squashfs"]
        );
    }
}
