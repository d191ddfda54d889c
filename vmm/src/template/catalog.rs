//! Finds templates by name, and stores users' templates. Each of those is a manifest and one or two
//! disks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use spacelet_error::{During, Error, Result, SnapshotProblem};
use spacelet_image::ImageCommands;
use spacelet_image::cache::Progress;
use spacelet_protocol::Settings;
use spacelet_store::{Blob, BlobStore, MANIFEST};
use tracing::debug;

use super::manifest::{IDENTITY, LAYOUT};
use super::{
    BUILT_IN_TEMPLATES, DiskInfo, RootDisk, RootDiskInfo, StoredDisk, TemplateManifest,
    built_in_recipe,
};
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
    /// The size of its disks, if they exist.
    pub bytes: Option<u64>,
    /// Those bytes by the id of the disk. Templates that name the same disk share it.
    pub disks: BTreeMap<String, u64>,
    /// Why its description can't be read.
    pub problem: Option<SnapshotProblem>,
}

/// What a template is made of.
pub(crate) struct TemplateContents {
    pub(crate) root: RootDisk,
    pub(crate) settings: Settings,
    pub(crate) commands: ImageCommands,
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

    /// A separate set of templates in `folder`, which shares this one's cache and built-in templates.
    #[must_use]
    pub fn in_folder(&self, folder: impl Into<PathBuf>) -> Self {
        Self {
            store: BlobStore::new(folder, LAYOUT),
            home: self.home.clone(),
        }
    }

    /// The files behind it, for copying templates to other storage and back.
    pub fn files(&self) -> &BlobStore {
        &self.store
    }

    /// All templates, including the built-in ones, sorted by name.
    pub fn list(&self) -> Result<Vec<TemplateInfo>> {
        self.names()?
            .into_iter()
            .map(|name| self.describe(&name))
            .collect()
    }

    /// The entry that [`list`](Self::list) would have for `name`.
    pub fn describe(&self, name: &str) -> Result<TemplateInfo> {
        let (manifest, problem) = match self.manifest(name) {
            Err(Error::Template { problem, .. }) => (None, Some(problem)),
            manifest => (manifest?, None),
        };
        let root = match &manifest {
            Some(manifest) => Some(self.root_info(name, manifest)),
            None => self.built_in_root_info(name),
        };
        let size = |disk: &DiskInfo| Some((disk.id.clone(), disk.path.metadata().ok()?.len()));
        let disks: Option<BTreeMap<_, _>> = root.and_then(|root| root.disks().map(size).collect());
        let built_at = manifest.as_ref().and_then(|manifest| {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(manifest.unix_seconds))
        });
        Ok(TemplateInfo {
            name: name.into(),
            bytes: disks.as_ref().map(|disks| disks.values().sum()),
            disks: disks.unwrap_or_default(),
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

    /// Stores the user's template `name` in the set `other`, as `new_name`. The two share their disks
    /// if they are on one file system.
    pub fn copy(&self, name: &str, other: &Self, new_name: &str) -> Result<()> {
        check_name(new_name)?;
        let (manifest, root) = self.open_stored(name)?.ok_or_else(|| self.unknown(name))?;
        other.publish(new_name, &manifest, root)
    }

    /// A value that changes whenever the disks of the user's template `name` do. `None` if there is
    /// none.
    pub fn revision(&self, name: &str) -> Option<String> {
        match self.manifest(name) {
            Ok(manifest) => Some(self.root_info(name, &manifest?).id().into()),
            // A damaged template exists too, and opening it says what is wrong.
            Err(_) => Some(String::new()),
        }
    }

    /// The path of one disk with all the files of the template `name`. It is built if it is missing.
    pub fn root_disk(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        self.contents(name, progress)?
            .root
            .info
            .single_disk(&self.home, progress)
    }

    /// The program and the arguments that the `ENTRYPOINT` and `CMD` of the template `name` stand for.
    /// As in Docker, any `args` replace `CMD`.
    pub fn entrypoint(&self, name: &str, args: &[String]) -> Result<Vec<String>> {
        self.check_exists(name)?;
        let commands = self
            .manifest(name)?
            .map(|manifest| manifest.additions.commands)
            .unwrap_or_default();
        if commands.entrypoint.is_empty() && commands.cmd.is_empty() {
            return Err(Error::invalid(
                format!("the template {name:?}"),
                "has no ENTRYPOINT and no CMD",
            ));
        }
        let args = if args.is_empty() { &commands.cmd } else { args };
        Ok([&commands.entrypoint, args].concat())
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

    /// Opens and verifies a template's disks. A user's template hides a built-in template of the same
    /// name.
    pub(crate) fn contents(
        &self,
        name: &str,
        progress: &dyn Fn(Progress),
    ) -> Result<TemplateContents> {
        match self.open_stored(name)? {
            Some((manifest, root)) => Ok(TemplateContents {
                root,
                settings: manifest.settings(),
                commands: manifest.additions.commands,
            }),
            None => self.built_in_contents(name, progress),
        }
    }

    /// `None` unless the user has built a template of this name.
    fn open_stored(&self, name: &str) -> Result<Option<(TemplateManifest, RootDisk)>> {
        while let Some(manifest) = self.manifest(name)? {
            let open = |disk| self.open_disk(name, disk);
            let disks = open(&manifest.base).and_then(|base| {
                Ok((base, manifest.additions.top.as_ref().map(open).transpose()?))
            });
            match disks {
                Ok((base, top)) => {
                    let info = self.root_info(name, &manifest);
                    return Ok(Some((manifest, RootDisk { info, base, top })));
                }
                // The template has just been rebuilt or removed. Reading the manifest under the
                // entry's lock would not rule that out: no lock reaches from the emulated host to
                // the machine outside.
                Err(Error::Template { .. }) if self.manifest(name)?.as_ref() != Some(&manifest) => {
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn open_disk(&self, name: &str, disk: &StoredDisk) -> Result<File> {
        let file_name = disk.file_name();
        match self.store.open_unlocked(name, &file_name, disk.checksum) {
            Ok(Some(file)) => Ok(file),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).during(format_args!("open {:?}", self.folder(name).join(file_name)))
            }
            _ => Err(Error::template(name, SnapshotProblem::Damaged(file_name))),
        }
    }

    pub(crate) fn built_in_contents(
        &self,
        name: &str,
        progress: &dyn Fn(Progress),
    ) -> Result<TemplateContents> {
        let recipe = built_in_recipe(name).ok_or_else(|| self.unknown(name))?;
        let entry = self.home.cache().build(recipe, progress)?;
        Ok(TemplateContents {
            root: RootDiskInfo::from(DiskInfo::in_entry(&entry)).open()?,
            settings: Settings::default(),
            commands: ImageCommands::default(),
        })
    }

    /// Stores `manifest` and its disks as the template `name`, or else changes nothing.
    pub(crate) fn publish(
        &self,
        name: &str,
        manifest: &TemplateManifest,
        root: RootDisk,
    ) -> Result<()> {
        debug!(name, disk = root.info.id(), "storing a template");
        let folder = self.folder(name);
        let action = format_args!("store the template in {folder:?}");
        let files = [root.base].into_iter().chain(root.top);
        let blob = |(disk, file): (&StoredDisk, _)| {
            Blob::durable(disk.file_name(), file, Some(disk.checksum))
        };
        let blobs = Vec::from_iter(manifest.disks().zip(files).map(blob));
        let bytes = manifest.encode().during(action)?;
        self.store.put(name, &bytes, &blobs).during(action)
    }

    /// The roots that are in use.
    pub(super) fn roots(&self) -> Result<Vec<RootDiskInfo>> {
        let names = self.names()?;
        let users = names
            .iter()
            .filter_map(|name| Some(self.root_info(name, &self.manifest(name).ok()??)));
        let built_in = BUILT_IN_TEMPLATES
            .iter()
            .filter_map(|(name, _)| self.built_in_root_info(name));
        Ok(users.chain(built_in).collect())
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.store.root().join(name)
    }

    fn root_info(&self, name: &str, manifest: &TemplateManifest) -> RootDiskInfo {
        let info = |disk: &StoredDisk| DiskInfo {
            path: self.folder(name).join(disk.file_name()),
            id: disk.id.clone(),
            checksum: Some(disk.checksum),
        };
        RootDiskInfo {
            base: info(&manifest.base),
            top: manifest.additions.top.as_ref().map(info),
        }
    }

    fn built_in_root_info(&self, name: &str) -> Option<RootDiskInfo> {
        let entry = self.home.cache().find(&built_in_recipe(name)?.key())?;
        Some(DiskInfo::in_entry(&entry).into())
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
            base: StoredDisk {
                id: id.into(),
                checksum: checksum::seal(&File::open(&disk).unwrap()).unwrap(),
            },
            additions: Default::default(),
            source: "base".into(),
            unix_seconds: 0,
            settings: Settings::default().to_file(),
        };
        let root = RootDiskInfo::from(DiskInfo {
            path: disk.clone(),
            id: id.into(),
            checksum: None,
        });
        templates
            .publish("app", &manifest, root.open().unwrap())
            .unwrap();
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
    fn a_copy_shares_the_disk_and_outlasts_a_rebuild() {
        let home = tempfile::tempdir().unwrap();
        let templates = Templates::at(&home).unwrap();
        let other = templates.in_folder(home.path().join("other"));
        let source = publish(&templates, "aa");
        templates.copy("app", &other, "kept").unwrap();
        publish(&templates, "bb");
        let kept = other.root_disk("kept", &|_| {}).unwrap();
        assert_eq!(
            kept.metadata().unwrap().ino(),
            source.metadata().unwrap().ino()
        );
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
        fs::write(folder.join(MANIFEST), b"SPLTTMPL\x03\0\0\0").unwrap();
        templates.prune().unwrap();
        assert_eq!(
            file_names(&templates),
            ["manifest", "notes", "root-aa.squashfs"]
        );
    }
}
