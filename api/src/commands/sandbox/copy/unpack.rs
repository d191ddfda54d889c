//! Writes a guest's files into a folder of this machine, trusting none of them.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use spacelet_server::confined::{ConfinedFolder, ConfinedPath};
use tar::{Archive, Entry, EntryType};

use super::summary::Summary;

/// The parser holds all of one entry's headers in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Writes nothing outside its folder, and follows no link in it.
pub struct Unpacker {
    root: PathBuf,
    folder: ConfinedFolder,
    keeps_git: bool,
    /// Only these may be the originals of hard links. Other files in the folder are the user's.
    written: BTreeSet<ConfinedPath>,
    pub summary: Summary,
}

impl Unpacker {
    pub fn new(root: &Path, keeps_git: bool) -> io::Result<Self> {
        Ok(Self {
            root: root.into(),
            folder: ConfinedFolder::open(root)?.without_links(),
            keeps_git,
            written: BTreeSet::new(),
            summary: Summary::default(),
        })
    }

    pub fn unpack(&mut self, input: impl Read) -> io::Result<()> {
        let limit = Cell::new(0);
        let mut archive = Archive::new(LimitedReader {
            input,
            limit: &limit,
        });
        let mut entries = archive.entries()?;
        loop {
            limit.set(MAX_HEADER_BYTES);
            let Some(mut entry) = entries.next().transpose()? else {
                break;
            };
            limit.set(u64::MAX);
            let name = entry.path()?.into_owned();
            self.add(&name, &mut entry)
                .and_then(|()| io::copy(&mut entry, &mut io::sink()))
                .map_err(|error| {
                    let name = format!("{name:?}");
                    io::Error::new(error.kind(), format!("{name:.400}: {error}"))
                })?;
        }
        // If a file could not be read, the input fails after the archive's end.
        limit.set(MAX_HEADER_BYTES);
        io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
    }

    /// The file appears whole, or stays as it was. The umask applies to `mode`.
    pub fn write_file(
        &mut self,
        path: &ConfinedPath,
        mut contents: impl Read,
        mode: u32,
        modified: Option<SystemTime>,
    ) -> io::Result<()> {
        let mut draft = tempfile::Builder::new()
            .prefix(".spacelet-")
            .permissions(Permissions::from_mode(mode & 0o777))
            .tempfile_in(&self.root)?;
        let size = io::copy(&mut contents, draft.as_file_mut())?;
        if let Some(time) = modified {
            draft.as_file().set_modified(time)?;
        }
        self.folder.replace(path, draft.path())?;
        self.written.insert(path.clone());
        self.summary.add_file(size);
        Ok(())
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let path = ConfinedPath::new(name)?;
        let Some((parent, _)) = path.split() else {
            return Ok(());
        };
        if self.is_left_out(&path) {
            if !self.is_left_out(&parent) {
                let reason = "it can name commands for git to run; add --with-git to copy it";
                self.summary.skip(path.as_path(), reason);
            }
            return Ok(());
        }
        self.folder.make_folders(&parent)?;
        let header = entry.header();
        let mode = header.mode()?;
        let seconds = Duration::from_secs(header.mtime().unwrap_or_default());
        let modified = SystemTime::UNIX_EPOCH.checked_add(seconds);
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match header.entry_type() {
            EntryType::Directory => self.make_folder(&path, mode)?,
            EntryType::Regular => {
                let size = entry.size();
                let contents = CompleteReader(entry.take(size));
                self.write_file(&path, contents, mode, modified)?;
            }
            EntryType::Symlink if stays_inside(&parent, &target) => {
                self.folder.make_link(&path, &target)?;
            }
            EntryType::Symlink => {
                let reason = "it is a link that leads out of the folder";
                self.summary.skip(path.as_path(), reason);
            }
            // A copy, since a further name for a link could lead elsewhere.
            EntryType::Link => match self.open_written(&ConfinedPath::new(target)?) {
                Some(original) => self.write_file(&path, original, mode, modified)?,
                None => {
                    let reason = "it is a hard link to no file that was copied";
                    self.summary.skip(path.as_path(), reason);
                }
            },
            _ => self.summary.skip(path.as_path(), "it is a special file"),
        }
        Ok(())
    }

    fn open_written(&self, path: &ConfinedPath) -> Option<File> {
        self.folder.open_file(self.written.get(path)?).ok()
    }

    /// A folder that exists keeps its mode.
    fn make_folder(&self, path: &ConfinedPath, mode: u32) -> io::Result<()> {
        match self.folder.make_folder(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.folder.make_folders(path)
            }
            made => {
                made?;
                let allowed = self.folder.describe(path)?.metadata.permissions().mode();
                self.folder.set_mode(path, allowed & (mode | 0o700))
            }
        }
    }

    fn is_left_out(&self, path: &ConfinedPath) -> bool {
        let mut names = path.as_path().iter();
        !self.keeps_git && names.any(|name| name.eq_ignore_ascii_case(".git"))
    }
}

/// Whether a link in `folder` leads to a path below the top. After a name, which may be another
/// link, `..` could lead anywhere.
fn stays_inside(folder: &ConfinedPath, target: &Path) -> bool {
    let components = target
        .components()
        .filter(|part| *part != Component::CurDir);
    let is_up = |part: &Component| *part == Component::ParentDir;
    let levels_up = components.clone().take_while(is_up).count();
    let mut rest = components.skip(levels_up);
    levels_up <= folder.as_path().iter().count()
        && rest.all(|part| matches!(part, Component::Normal(_)))
}

struct LimitedReader<'a, R> {
    input: R,
    /// How many more bytes may be read.
    limit: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let left = self.limit.get().checked_sub(count as u64);
        self.limit
            .set(left.ok_or_else(|| io::Error::other("an entry's headers are over 1 MiB"))?);
        Ok(count)
    }
}

/// Fails if the input ends before its limit.
struct CompleteReader<R>(io::Take<R>);

impl<R: Read> Read for CompleteReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(ErrorKind::UnexpectedEof.into()),
            count => Ok(count),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use tar::{Builder, Header};

    use super::*;

    /// Each entry has a kind, a name, and its contents or its target.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for (kind, name, text) in entries {
            let mut header = Header::new_gnu();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            let contents = if kind.is_file() { text } else { "" };
            header.set_link_name_literal(text).unwrap();
            header.set_size(contents.len() as u64);
            header.set_cksum();
            builder.append(&header, contents.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn names(folder: &Path) -> Vec<std::ffi::OsString> {
        let top = ConfinedPath::default();
        ConfinedFolder::open(folder).unwrap().names(&top).unwrap()
    }

    #[test]
    fn only_what_is_safe_is_kept() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("own"), "secret").unwrap();
        let bytes = archive(&[
            (EntryType::Regular, "/a/tool", "text"),
            (EntryType::Link, "stolen", "own"),
            (EntryType::Symlink, "a/near", "../a/tool"),
            (EntryType::Link, "same", "a/tool"),
            (EntryType::Symlink, "a/top", ".."),
            (EntryType::Symlink, "above", "a/top/.."),
            (EntryType::Link, "moved", "a/top"),
            (EntryType::Symlink, "absolute", "/etc"),
            (EntryType::Symlink, "parent", ".."),
            (EntryType::Fifo, "pipe", ""),
            (EntryType::Regular, ".GIT/config", "text"),
        ]);
        let mut unpacker = Unpacker::new(root.path(), false).unwrap();
        unpacker.unpack(&bytes[..]).unwrap();
        assert_eq!(names(root.path()), ["a", "own", "same"]);
        assert_eq!(fs::read(root.path().join("a/near")).unwrap(), b"text");
        let metadata = fs::metadata(root.path().join("same")).unwrap();
        assert_eq!(metadata.permissions().mode() & 0o7100, 0o100);
    }

    #[test]
    fn nothing_is_written_outside_through_a_link_or_in_part() {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().join("root");
        fs::create_dir_all(root.join(".git")).unwrap();
        symlink("..", root.join("old")).unwrap();
        let mut cut_short = archive(&[(EntryType::Regular, "file", "text")]);
        cut_short.truncate(514);
        let archives = [
            archive(&[(EntryType::Regular, "../file", "text")]),
            archive(&[(EntryType::Regular, "old/file", "text")]),
            archive(&[
                (EntryType::Symlink, "new", ".git"),
                (EntryType::Regular, "new/config", "text"),
            ]),
            cut_short,
        ];
        for bytes in archives {
            let mut unpacker = Unpacker::new(&root, false).unwrap();
            unpacker.unpack(&bytes[..]).unwrap_err();
        }
        assert_eq!(names(outside.path()), ["root"]);
        assert_eq!(names(&root), [".git", "new", "old"]);
        assert!(names(&root.join(".git")).is_empty());
    }
}
