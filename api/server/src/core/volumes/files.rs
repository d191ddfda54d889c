//! Reads and changes a volume's files without a sandbox.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;

use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::quota::VolumeWriter;
use super::registry::Volumes;
use super::usage::Destination;
use super::volume::Volume;
use crate::confined::{ConfinedFolder, ConfinedPath, EntryInfo, MIN_ENTRY_BYTES};
use crate::{Code, Problem, Result};

const DEFAULT_FILE_MODE: u32 = 0o644;
const MAX_TREE_ENTRIES: usize = 50_000;

/// The calls on one path of a volume. They block.
pub struct VolumeFiles {
    volumes: Arc<Volumes>,
    volume: Arc<Volume>,
    folder: ConfinedFolder,
    path: ConfinedPath,
}

#[derive(Clone, Copy)]
pub struct WriteOptions {
    /// The default is the mode of the file that is replaced, or else 644.
    pub mode: Option<u32>,
    pub replaces: bool,
}

impl Volumes {
    /// Runs `work` on a thread that may block. `path` starts at the top of the volume.
    pub async fn at_path<T: Send + 'static>(
        self: &Arc<Self>,
        volume: Arc<Volume>,
        path: String,
        work: impl FnOnce(VolumeFiles) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let volumes = self.clone();
        let open_and_work = move |volume: Arc<Volume>| {
            let failed = |error| failure("use", &path, error);
            work(VolumeFiles {
                path: ConfinedPath::new(&path).map_err(failed)?,
                folder: ConfinedFolder::open(&volume.folder).map_err(failed)?,
                volumes,
                volume,
            })
        };
        volume.run_blocking(open_and_work).await?
    }
}

impl VolumeFiles {
    pub fn open(&self) -> Result<Arc<File>> {
        let file = self.folder.open_file(&self.path);
        let file = Arc::new(file.map_err(self.failed("read"))?);
        self.volume.usage.add_download(&file);
        Ok(file)
    }

    pub fn describe(&self) -> Result<EntryInfo> {
        self.folder
            .describe(&self.path)
            .map_err(self.failed("find"))
    }

    /// Describes the folder's first `count` entries whose names pass `is_wanted`.
    pub fn list(&self, is_wanted: impl Fn(&OsStr) -> bool, count: usize) -> Result<Vec<EntryInfo>> {
        self.entries(&self.path, is_wanted, count)
            .map_err(self.failed("list"))
    }

    /// Describes what is up to `depth` levels below the folder.
    pub fn list_tree(&self, depth: u32) -> Result<Vec<EntryInfo>> {
        let mut found = Vec::new();
        let mut unlisted = VecDeque::from([(self.path.clone(), 1)]);
        while let Some((folder, level)) = unlisted.pop_front() {
            let entries = match self.entries(&folder, |_| true, MAX_TREE_ENTRIES + 1) {
                Err(error) if level > 1 && error.kind() == ErrorKind::NotFound => continue,
                entries => entries.map_err(self.failed("list"))?,
            };
            let subfolders = entries
                .iter()
                .filter(|entry| level < depth && entry.metadata.is_dir());
            unlisted.extend(subfolders.map(|entry| (entry.path.clone(), level + 1)));
            found.extend(entries);
            if found.len() > MAX_TREE_ENTRIES {
                return Err(Code::TooLarge
                    .because(format!("the listing has over {MAX_TREE_ENTRIES} entries")));
            }
        }
        found.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(found)
    }

    /// Writes a file whole or not at all, and makes its parents. It is on disk when this returns.
    pub fn write(
        &self,
        chunks: impl Iterator<Item = Result<impl AsRef<[u8]>>>,
        options: WriteOptions,
    ) -> Result<EntryInfo> {
        let failed = self.failed("write");
        let old = match self.folder.describe(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            old => Some(old.map_err(&failed)?.metadata),
        };
        match &old {
            Some(old) if old.is_dir() => return Err(failed(Errno::ISDIR.into())),
            Some(_) if !options.replaces => return Err(failed(Errno::EXIST.into())),
            _ => {}
        }
        let old_mode = old.filter(|old| old.is_file()).map(|old| old.mode());
        let mode = options.mode.or(old_mode).unwrap_or(DEFAULT_FILE_MODE);

        let writer = self.writer();
        writer.add(MIN_ENTRY_BYTES, Destination::Draft)?;
        let mut draft = NamedTempFile::new_in(self.volumes.uploads_folder()).map_err(&failed)?;
        for chunk in chunks {
            let chunk = chunk?;
            writer.add(chunk.as_ref().len() as u64, Destination::Draft)?;
            let file = draft.as_file_mut();
            file.write_all(chunk.as_ref()).map_err(&failed)?;
        }
        let file = draft.as_file();
        file.set_permissions(Permissions::from_mode(mode & 0o777))
            .and_then(|()| file.sync_all())
            .map_err(&failed)?;
        let (parent, _) = self.path.split().unwrap_or_default();
        self.make_folders(&parent, &writer)?;
        let placed = if options.replaces {
            self.folder.replace(&self.path, draft.path())
        } else {
            self.folder.add(&self.path, draft.path())
        };
        placed.map_err(&failed)?;
        writer.publish_draft();
        self.folder.sync_name(&self.path).map_err(&failed)?;
        self.describe()
    }

    /// Makes a folder that doesn't exist yet, in a parent that does.
    pub fn make_folder(&self) -> Result<()> {
        let writer = self.writer();
        writer.add(MIN_ENTRY_BYTES, Destination::Folder)?;
        self.folder
            .make_folder(&self.path)
            .map_err(self.failed("make"))
    }

    /// Makes the folder and its parents, unless they exist.
    pub fn make_folder_and_parents(&self) -> Result<()> {
        self.make_folders(&self.path, &self.writer())
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        // A cluster uploads a volume only if it has had a writer.
        let _writer = self.writer();
        self.folder
            .set_mode(&self.path, mode)
            .map_err(self.failed("set the mode of"))
    }

    /// Removes a file, a link, or a folder with all that it holds.
    pub fn remove(&self) -> Result<()> {
        if self.path.split().is_none() {
            return Err(Code::Invalid.because("the path must end in a name"));
        }
        // When a writer leaves, the volume is due for a measurement.
        let _writer = self.writer();
        self.folder
            .remove(&self.path)
            .map_err(self.failed("remove"))
    }

    fn make_folders(&self, path: &ConfinedPath, writer: &VolumeWriter) -> Result<()> {
        let failed = self.failed("make the folders of");
        let count = self.folder.missing_folders(path).map_err(&failed)?.len() as u64;
        if count > 0 {
            writer.add(count * MIN_ENTRY_BYTES, Destination::Folder)?;
        }
        self.folder.make_folders(path).map_err(failed)
    }

    fn entries(
        &self,
        folder: &ConfinedPath,
        is_wanted: impl Fn(&OsStr) -> bool,
        count: usize,
    ) -> io::Result<Vec<EntryInfo>> {
        let is_gone = |entry: &io::Result<EntryInfo>| matches!(entry, Err(error) if error.kind() == ErrorKind::NotFound);
        let names = self.folder.names(folder)?.into_iter();
        names
            .filter(|name| is_wanted(name))
            .map(|name| self.folder.describe(&folder.join(&name)?))
            .filter(|entry| !is_gone(entry))
            .take(count)
            .collect()
    }

    fn writer(&self) -> VolumeWriter {
        VolumeWriter::new(self.volumes.clone(), self.volume.clone())
    }

    fn failed(&self, verb: &str) -> impl Fn(io::Error) -> Problem {
        move |error| failure(verb, &self.path.as_path().to_string_lossy(), error)
    }
}

fn failure(verb: &str, path: &str, error: io::Error) -> Problem {
    let code = match error.kind() {
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::PermissionDenied => Code::Forbidden,
        ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty | ErrorKind::ResourceBusy => {
            Code::Conflict
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::DiskFull,
        ErrorKind::InvalidInput
        | ErrorKind::InvalidFilename
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory => Code::Invalid,
        _ if Errno::from_io_error(&error) == Some(Errno::LOOP) => Code::Invalid,
        _ => Code::Internal,
    };
    code.because(format!("cannot {verb} {path:?} in the volume: {error}"))
}
