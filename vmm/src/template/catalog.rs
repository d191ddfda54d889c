//! The templates that a user has built. Each is a folder, in which the disk is put first, so that
//! renaming the manifest is the one step from the old template to the new.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use spacelet_error::{During, Error, Result, SnapshotProblem};
use spacelet_image::cache::Progress;
use spacelet_protocol::Settings;
use spacelet_store::checksum;

use super::{BUILT_IN_TEMPLATES, Place, Record, Root, built_in_recipe, record};
use crate::home::Home;
use crate::saving::{check_room, create_private};
use crate::util::{check_name, random_bytes};

/// A random name that lasts until the template is removed. A server shares the template by it.
const IDENTITY: &str = "identity";
const UNFINISHED: &str = "unfinished";

/// The templates that have been [built](crate::TemplateBuilder::build). Any number of processes
/// may share them.
#[derive(Debug, Clone)]
pub struct Templates {
    pub(crate) home: Home,
}

/// A template in a list.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TemplateInfo {
    /// What opens it.
    pub name: String,
    /// What it was built from. `None` if it is built in, or has a problem.
    pub source: Option<String>,
    /// `None` likewise.
    pub built_at: Option<SystemTime>,
    /// The size of its root disk, if that exists.
    pub bytes: Option<u64>,
    /// Why its description can't be read.
    pub problem: Option<SnapshotProblem>,
}

impl Templates {
    /// Those in `$SPACELET_HOME` or the XDG folders.
    pub fn open() -> Result<Self> {
        Home::from_env().map(|home| Self { home })
    }

    /// Those in the state folder that [`home`](crate::TemplateBuilder::home) names.
    pub fn at(home: impl AsRef<Path>) -> Result<Self> {
        Home::at(home.as_ref()).map(|home| Self { home })
    }

    /// All of them by name, with the built-in ones.
    pub fn list(&self) -> Result<Vec<TemplateInfo>> {
        let describe = |name: String| {
            let (record, problem) = match self.record(&name) {
                Err(Error::Template { problem, .. }) => (None, Some(problem)),
                record => (record?, None),
            };
            let disk = match &record {
                Some(record) => Some(self.place(&name, record).path),
                None => self.built_in(&name).map(|place| place.path),
            };
            let time = |it: &Record| {
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(it.unix_seconds))
            };
            Ok(TemplateInfo {
                name,
                bytes: disk.and_then(|it| Some(it.metadata().ok()?.len())),
                built_at: record.as_ref().and_then(time),
                source: record.map(|it| it.source),
                problem,
            })
        };
        self.names()?.into_iter().map(describe).collect()
    }

    /// Deletes the template `name`. Its sandboxes go on, whether running or saved, and so do the
    /// templates that were built from it. What it was built with stays until [`prune`](Self::prune).
    pub fn remove(&self, name: &str) -> Result<()> {
        self.require(name)?;
        if !self.has_own(name) {
            let problem = "is built in, and can't be removed";
            return Err(Error::invalid(format!("the template {name:?}"), problem));
        }
        let folder = self.folder(name);
        let remove = || {
            let _lock = self.lock()?;
            fs::remove_file(folder.join(record::FILE))?;
            fs::remove_dir_all(&folder)
        };
        remove().during(format_args!("remove {folder:?}"))
    }

    /// A value that changes whenever the user's template `name` is rebuilt. `None` if there is none.
    pub fn revision(&self, name: &str) -> Option<String> {
        match self.record(name) {
            Ok(record) => Some(record?.id),
            // A damaged template exists too, and opening it says what is wrong.
            Err(_) => Some(String::new()),
        }
    }

    /// The path of the root disk of the template `name`. A built-in one is built if it is missing.
    pub fn root_disk(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        let (root, _) = self.root(name, progress)?;
        Ok(root.place.path)
    }

    /// What tells the user's template `name` from an earlier or later one of that name, if it has
    /// been [assigned](Self::assign_identity). A rebuild keeps it, and a removal doesn't.
    pub fn identity(&self, name: &str) -> Option<String> {
        check_name(name).ok()?;
        let path = self.folder(name).join(IDENTITY);
        fs::read_to_string(path).ok().filter(|id| !id.is_empty())
    }

    /// The [identity](Self::identity) of the template `name`, which is given one if it has none.
    pub fn assign_identity(&self, name: &str) -> Result<String> {
        let _lock = self.lock().during("lock the templates")?;
        self.require(name)?;
        if let Some(identity) = self.identity(name) {
            return Ok(identity);
        }
        let identity = format!("{:032x}", u128::from_ne_bytes(random_bytes()?));
        let folder = self.folder(name);
        let write = || {
            let mut file = File::create(folder.join(IDENTITY))?;
            file.write_all(identity.as_bytes())?;
            file.sync_all()?;
            File::open(&folder)?.sync_all()
        };
        write().during(format_args!("write in {folder:?}"))?;
        Ok(identity)
    }

    pub(crate) fn has_own(&self, name: &str) -> bool {
        check_name(name).is_ok() && self.folder(name).join(record::FILE).exists()
    }

    pub(crate) fn require(&self, name: &str) -> Result<()> {
        match built_in_recipe(name).is_some() || self.has_own(name) {
            true => Ok(()),
            false => Err(self.unknown(name)),
        }
    }

    /// `None` unless the user has built one of this name.
    pub(crate) fn record(&self, name: &str) -> Result<Option<Record>> {
        let path = self.folder(name).join(record::FILE);
        match check_name(name).ok().map(|()| fs::read(&path)) {
            None => Ok(None),
            Some(Err(error)) if is_absent(&error) => Ok(None),
            Some(read) => Record::decode(&read.during(format_args!("read {path:?}"))?)
                .map(Some)
                .map_err(|problem| harmed(name, problem)),
        }
    }

    /// The user's own comes before a built-in one of the same name.
    pub(crate) fn root(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<(Root, Settings)> {
        while let Some(record) = self.record(name)? {
            let place = self.place(name, &record);
            let open = || {
                let file = File::open(&place.path)?;
                io::Result::Ok(checksum::verify(&file, record.checksum)?.then_some(file))
            };
            match open() {
                Ok(Some(file)) => return Ok((Root { place, file }, record.settings())),
                Err(error) if !is_absent(&error) => {
                    return Err(error).during(format_args!("open {:?}", place.path));
                }
                // It has just been rebuilt or removed.
                _ if self.record(name)?.as_ref() != Some(&record) => {}
                _ => return Err(harmed(name, SnapshotProblem::Damaged(record.disk_name()))),
            }
        }
        self.built_in_root(name, progress)
    }

    pub(crate) fn built_in_root(
        &self,
        name: &str,
        progress: &dyn Fn(Progress),
    ) -> Result<(Root, Settings)> {
        let recipe = built_in_recipe(name).ok_or_else(|| self.unknown(name))?;
        let entry = self.home.cache().build(recipe, progress)?;
        Ok((Place::in_entry(&entry).open()?, Settings::default()))
    }

    /// Makes `record`, with the disk at `source`, the template `name`, or else changes nothing.
    pub(crate) fn publish(&self, name: &str, record: &Record, source: &Path) -> Result<()> {
        let folder = self.folder(name);
        let unfinished = folder.join(UNFINISHED);
        let finish = |name: &str| {
            File::open(&unfinished)?.sync_all()?;
            fs::rename(&unfinished, folder.join(name))?;
            File::open(&folder)?.sync_all()
        };
        let publish = || {
            create_private(&folder)?;
            let disk = File::open(folder.join(record.disk_name()));
            if !disk.is_ok_and(|it| checksum::verify(&it, record.checksum).unwrap_or(false)) {
                if fs::hard_link(source, &unfinished).is_err() {
                    check_room(&folder, source.metadata()?.len())?;
                    fs::copy(source, &unfinished)?;
                }
                finish(&record.disk_name())?;
                // Renaming one link of a file onto another does nothing.
                let _ = fs::remove_file(&unfinished);
            }
            File::create_new(&unfinished)?.write_all(&record.encode()?)?;
            finish(record::FILE)?;
            File::open(self.home.templates())?.sync_all()
        };
        let published = self.lock().and_then(|_lock| {
            self.sweep(name);
            let published = publish();
            self.sweep(name);
            published
        });
        published.during(format_args!("store the template in {folder:?}"))
    }

    /// The ids of the root disks that are in use.
    pub(super) fn root_ids(&self) -> Result<Vec<String>> {
        let own = (self.names()?.into_iter()).filter_map(|name| Some(self.record(&name).ok()??.id));
        let built_in = BUILT_IN_TEMPLATES
            .iter()
            .filter_map(|it| Some(self.built_in(it.0)?.id));
        Ok(own.chain(built_in).collect())
    }

    /// Deletes what a killed build or removal has left.
    pub(super) fn sweep_all(&self) -> io::Result<()> {
        let _lock = self.lock()?;
        (self.folder_names()?.iter()).for_each(|name| self.sweep(name));
        Ok(())
    }

    /// Deletes our files that the manifest doesn't name. The caller holds the lock.
    fn sweep(&self, name: &str) {
        let folder = self.folder(name);
        let _ = fs::remove_file(folder.join(UNFINISHED));
        // A later release may know what it names.
        let Ok(record) = self.record(name) else {
            return;
        };
        if record.is_none() {
            let _ = fs::remove_file(folder.join(IDENTITY));
        }
        let kept = record.map(|it| it.disk_name());
        for file in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            if name.starts_with("root-") && name.ends_with(".squashfs") && Some(name) != kept {
                let _ = fs::remove_file(file.path());
            }
        }
        // It fails unless the folder is empty.
        let _ = fs::remove_dir(folder);
    }

    fn lock(&self) -> io::Result<File> {
        create_private(self.home.templates())?;
        let handle = File::open(self.home.templates())?;
        handle.lock().map(|()| handle)
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.home.templates().join(name)
    }

    fn place(&self, name: &str, record: &Record) -> Place {
        Place {
            path: self.folder(name).join(record.disk_name()),
            id: record.id.clone(),
            checksum: Some(record.checksum),
        }
    }

    fn built_in(&self, name: &str) -> Option<Place> {
        let entry = self.home.cache().find(&built_in_recipe(name)?.key())?;
        Some(Place::in_entry(&entry))
    }

    fn folder_names(&self) -> io::Result<Vec<String>> {
        let listing = match fs::read_dir(self.home.templates()) {
            Err(error) if is_absent(&error) => return Ok(Vec::new()),
            listing => listing?,
        };
        let names = listing
            .flatten()
            .filter_map(|it| it.file_name().into_string().ok());
        Ok(names.filter(|name| check_name(name).is_ok()).collect())
    }

    fn names(&self) -> Result<Vec<String>> {
        let folder = self.home.templates();
        let mut names = self
            .folder_names()
            .during(format_args!("list {folder:?}"))?;
        names.retain(|name| self.has_own(name));
        names.extend(BUILT_IN_TEMPLATES.map(|(name, _)| name.to_owned()));
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn unknown(&self, name: &str) -> Error {
        (self.names()).map_or_else(|error| error, |known| Error::unknown_template(name, known))
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn harmed(name: &str, problem: SnapshotProblem) -> Error {
    Error::template(name, problem)
}
