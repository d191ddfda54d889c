//! A volume's files as a cluster stores them: a list of entries, and a blob file for each one's contents.
//!
//! Files, folders, symbolic links and hard links are kept, with their modes and modification times.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use spacelet_cluster::{Blobs, Folder};
use spacelet_store::Envelope;
use tokio::task::spawn_blocking;

use super::volume::{FileVersion, KnownFiles, VolumeRecord};
use crate::confined::{ConfinedFolder, ConfinedPath, EntryInfo, MIN_ENTRY_BYTES};
use crate::{Code, Problem, Result};

const ENVELOPE: Envelope = Envelope {
    file: "manifest",
    magic: *b"SPLTVOLM",
    version: 1,
};
const FILES_AT_ONCE: usize = 8;
/// A file that is renamed during a pass may be missed, so passes are repeated until two agree.
const MAX_PASSES: usize = 4;
/// A second write within one tick of the clock leaves a file's times as they are.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// A stored format: its fields must not change. A folder comes before what it holds.
#[derive(Serialize, Deserialize)]
struct StoredEntry {
    path: Vec<u8>,
    mode: u32,
    /// Seconds since 1970, and nanoseconds.
    modified: (i64, u32),
    kind: EntryKind,
}

#[derive(Serialize, Deserialize)]
enum EntryKind {
    Folder,
    File {
        id: String,
        length: u64,
    },
    SymbolicLink(Vec<u8>),
    /// With the path of an earlier entry.
    HardLink(Vec<u8>),
}

pub fn folder_name(volume_id: &str) -> String {
    format!("volumes/{volume_id}")
}

/// Uploads what has changed in `folder`. Pass the result's second part next time, once the first is stored.
pub async fn upload(
    blobs: &Blobs,
    record: &VolumeRecord,
    folder: &Path,
    known: &KnownFiles,
) -> Result<(Folder, KnownFiles)> {
    let root = Arc::new(
        ConfinedFolder::open(folder)
            .map_err(failure)?
            .without_links(),
    );
    let mut ids = known.clone();
    let mut listing = list(&root).await?;
    let started_at = SystemTime::now();
    for pass in 1.. {
        let mut new = HashMap::new();
        for info in listing.iter().filter(|info| info.metadata.is_file()) {
            let version = version_of(&info.metadata);
            if !ids.contains_key(&version) {
                new.insert(version, info.path.clone());
            }
        }
        let uploads = new.into_iter().map(|(version, path)| {
            let root = root.clone();
            async move {
                let opened = spawn_blocking(move || open_to_read(&root, &path)).await?;
                Result::<_>::Ok(match opened.map_err(failure)? {
                    Some(file) => Some((version, blobs.upload(file).await?)),
                    None => None,
                })
            }
        });
        let uploaded = stream::iter(uploads).buffer_unordered(FILES_AT_ONCE);
        ids.extend(
            uploaded
                .try_collect::<Vec<_>>()
                .await?
                .into_iter()
                .flatten(),
        );
        if pass == MAX_PASSES {
            break;
        }
        let again = list(&root).await?;
        let name = |info: &EntryInfo| (info.path.clone(), info.metadata.ino());
        if again.iter().map(name).eq(listing.iter().map(name)) {
            break;
        }
        listing = again;
    }

    let mut files = BTreeMap::new();
    let mut settled = HashMap::new();
    let mut first_paths = HashMap::new();
    let mut entries = Vec::new();
    for EntryInfo {
        path,
        metadata,
        target,
    } in listing
    {
        let path = path.as_path().as_os_str().as_bytes().to_vec();
        let version = version_of(&metadata);
        let kind = if metadata.is_dir() {
            EntryKind::Folder
        } else if let Some(target) = target {
            EntryKind::SymbolicLink(target.as_os_str().as_bytes().into())
        } else if let Some(first) = first_paths.get(&metadata.ino()) {
            EntryKind::HardLink(Vec::clone(first))
        } else if let Some(id) = ids.get(&version) {
            first_paths.insert(metadata.ino(), path.clone());
            files.insert(id.clone(), MIN_ENTRY_BYTES.max(metadata.blocks() * 512));
            if time_of((metadata.ctime(), 0)) + SETTLE_TIME < started_at {
                settled.insert(version, id.clone());
            }
            EntryKind::File {
                id: id.clone(),
                length: metadata.len(),
            }
        } else {
            continue;
        };
        entries.push(StoredEntry {
            path,
            mode: metadata.mode() & 0o7777,
            modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
            kind,
        });
    }
    let stored = Folder {
        name: folder_name(&record.id),
        key: record.key.clone(),
        manifest: ENVELOPE.encode(&entries).map_err(failure)?,
        files,
    };
    Ok((stored, settled))
}

/// Fills the empty `folder`. `drafts` is a folder on the same file system.
pub async fn download(blobs: &Blobs, manifest: &[u8], folder: &Path, drafts: &Path) -> Result<()> {
    let entries: Vec<StoredEntry> = ENVELOPE
        .decode(manifest)
        .map_err(|error| failure(io::Error::other(error)))?;
    let root = Arc::new(
        ConfinedFolder::open(folder)
            .map_err(failure)?
            .without_links(),
    );
    let (files, others): (Vec<_>, Vec<_>) = entries
        .into_iter()
        .partition(|entry| matches!(entry.kind, EntryKind::File { .. }));
    let others = Arc::new(others);
    with_entries(&root, &others, make_folders).await?;
    let downloads = files
        .into_iter()
        .map(|entry| download_file(blobs, root.clone(), entry, drafts.into()));
    let downloads = stream::iter(downloads).buffer_unordered(FILES_AT_ONCE);
    downloads.try_collect::<()>().await?;
    with_entries(&root, &others, finish).await
}

async fn with_entries(
    root: &Arc<ConfinedFolder>,
    entries: &Arc<Vec<StoredEntry>>,
    work: fn(&ConfinedFolder, &[StoredEntry]) -> io::Result<()>,
) -> Result<()> {
    let root = root.clone();
    let entries = entries.clone();
    spawn_blocking(move || work(&root, &entries))
        .await?
        .map_err(failure)
}

fn make_folders(root: &ConfinedFolder, entries: &[StoredEntry]) -> io::Result<()> {
    for entry in entries {
        if matches!(entry.kind, EntryKind::Folder) && !entry.path.is_empty() {
            root.make_folder(&confined(&entry.path)?)?;
        }
    }
    Ok(())
}

async fn download_file(
    blobs: &Blobs,
    root: Arc<ConfinedFolder>,
    entry: StoredEntry,
    drafts: PathBuf,
) -> Result<()> {
    let draft = tempfile::NamedTempFile::new_in(drafts).map_err(failure)?;
    if let EntryKind::File { id, length } = &entry.kind {
        let into = draft.as_file().try_clone().map_err(failure)?;
        blobs.download(id, *length, into).await?;
    }
    let add = move || {
        // Over 9p, a late write of cached pages would change the time again.
        draft.as_file().sync_data()?;
        entry.set_metadata(draft.as_file())?;
        root.replace(&confined(&entry.path)?, draft.path())
    };
    spawn_blocking(add).await?.map_err(failure)
}

/// Makes the links, and then gives the folders their modes and times, innermost first.
fn finish(root: &ConfinedFolder, entries: &[StoredEntry]) -> io::Result<()> {
    for entry in entries {
        let path = confined(&entry.path)?;
        match &entry.kind {
            EntryKind::SymbolicLink(target) => {
                root.make_link(&path, OsStr::from_bytes(target).as_ref())?
            }
            EntryKind::HardLink(first) => root.make_hard_link(&path, &confined(first)?)?,
            EntryKind::Folder | EntryKind::File { .. } => {}
        }
    }
    for entry in entries.iter().rev() {
        if matches!(entry.kind, EntryKind::Folder) {
            entry.set_metadata(&root.open_folder(&confined(&entry.path)?)?)?;
        }
    }
    Ok(())
}

impl StoredEntry {
    fn set_metadata(&self, file: &File) -> io::Result<()> {
        file.set_modified(time_of(self.modified))?;
        file.set_permissions(Permissions::from_mode(self.mode))
    }
}

/// Every entry, each folder before what it holds. What vanishes meanwhile is left out.
async fn list(root: &Arc<ConfinedFolder>) -> Result<Vec<EntryInfo>> {
    let root = root.clone();
    let list = move || {
        let mut entries = Vec::new();
        let mut unvisited = vec![ConfinedPath::default()];
        while let Some(path) = unvisited.pop() {
            let Some(info) = unless_vanished(root.describe(&path))? else {
                continue;
            };
            if info.metadata.is_dir() {
                // As when the volume is measured.
                if info.metadata.mode() & 0o500 != 0o500 {
                    unless_vanished(root.set_mode(&path, info.metadata.mode() | 0o500))?;
                }
                for name in unless_vanished(root.names(&path))?.unwrap_or_default() {
                    unvisited.push(path.join(&name)?);
                }
            }
            entries.push(info);
        }
        Ok(entries)
    };
    spawn_blocking(list).await?.map_err(failure)
}

/// A file that its owner may not read is made readable for a moment.
fn open_to_read(root: &ConfinedFolder, path: &ConfinedPath) -> io::Result<Option<File>> {
    let open = || match root.open_file(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let mode = root.describe(path)?.metadata.mode();
            root.set_mode(path, mode | 0o400)?;
            let file = root.open_file(path);
            root.set_mode(path, mode).and(file)
        }
        opened => opened,
    };
    unless_vanished(open())
}

fn unless_vanished<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match outcome {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | IsADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn version_of(file: &Metadata) -> FileVersion {
    let times = [
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
    ];
    (file.ino(), file.len(), times)
}

fn time_of((seconds, nanoseconds): (i64, u32)) -> SystemTime {
    let time = jiff::Timestamp::new(seconds, nanoseconds as i32);
    let since_1970 = time.unwrap_or_default().as_duration();
    if since_1970.is_negative() {
        SystemTime::UNIX_EPOCH - since_1970.unsigned_abs()
    } else {
        SystemTime::UNIX_EPOCH + since_1970.unsigned_abs()
    }
}

fn confined(path: &[u8]) -> io::Result<ConfinedPath> {
    ConfinedPath::new(OsStr::from_bytes(path))
}

fn failure(error: io::Error) -> Problem {
    Code::Internal.because(format!("cannot copy a volume's files: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let kinds = [
            EntryKind::Folder,
            EntryKind::File {
                id: "i".into(),
                length: 9,
            },
            EntryKind::SymbolicLink(b"s".into()),
            EntryKind::HardLink(b"h".into()),
        ];
        let entries = kinds.map(|kind| StoredEntry {
            path: b"p".into(),
            mode: 7,
            modified: (1, 3),
            kind,
        });
        let bytes = ENVELOPE.encode(&Vec::from(entries)).unwrap();
        assert_eq!(bytes[..12], *b"SPLTVOLM\x01\0\0\0");
        let kinds: [&[u8]; 4] = [b"\0", b"\x01\x01i\x09", b"\x02\x01s", b"\x03\x01h"];
        let entries = kinds.map(|kind| [b"\x01p\x07\x02\x03", kind].concat());
        assert_eq!(bytes[16..], [&[4], &entries.concat()[..]].concat());
    }
}
