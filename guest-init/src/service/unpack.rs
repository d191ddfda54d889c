//! Unpacks a tar archive that the host sends. Each file appears whole, or stays as it was.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Cursor, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::service::Response;
use tar::{Archive, Entry, EntryType};

use super::call::receive_chunk;
use crate::cgroup::freezer::Freezer;
use crate::connection::ServiceConnection;
use crate::error::{Context, Result};
use crate::files::atomic::AtomicFile;
use crate::files::{make_folder, make_parents};

const ACTION: &str = "unpack the archive";
/// The parser holds all of one entry's headers in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub fn unpack(root: &Path, connection: &mut ServiceConnection, freezer: &Freezer) -> Result<()> {
    freezer.when_thawed(|| make_folder(root))?;
    connection.send(&Response::Done)?;
    let read_limit = Cell::new(0);
    let mut archive = Archive::new(UploadReader {
        connection,
        chunk: Cursor::default(),
        has_data: false,
        has_ended: false,
        read_limit: &read_limit,
    });
    let mut unpacker = Unpacker {
        root,
        freezer,
        folders: Vec::new(),
        links: HashSet::new(),
    };
    let unpacked = unpacker.add_all(&mut archive, &read_limit);
    unpacked.and(freezer.when_thawed(|| unpacker.finish_folders()))?;
    // Padding follows the archive's end.
    read_limit.set(u64::MAX);
    io::copy(&mut archive.into_inner(), &mut io::sink()).context(ACTION)?;
    Ok(())
}

/// The bytes of the host's `Data` calls.
struct UploadReader<'a> {
    connection: &'a mut ServiceConnection,
    chunk: Cursor<Vec<u8>>,
    has_data: bool,
    has_ended: bool,
    /// How many more bytes may be read.
    read_limit: &'a Cell<u64>,
}

impl Read for UploadReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 && !self.has_ended {
            match receive_chunk(self.connection) {
                Ok(Some(bytes)) => self.chunk = Cursor::new(bytes.into_vec()),
                Ok(None) if self.has_data => self.has_ended = true,
                Ok(None) => return Err(io::Error::other("it is empty")),
                Err(_) => return Err(io::Error::other("the upload broke off")),
            }
            self.has_data = true;
        }
        let count = self.chunk.read(buffer)?;
        let left = self
            .read_limit
            .get()
            .checked_sub(count as u64)
            .ok_or_else(|| io::Error::other("an entry's headers are over 1 MiB"))?;
        self.read_limit.set(left);
        Ok(count)
    }
}

struct Unpacker<'a> {
    root: &'a Path,
    freezer: &'a Freezer,
    /// Each folder's path, mode and time. The mode and time are set once its entries are there.
    folders: Vec<(PathBuf, u32, u64)>,
    /// The symbolic links that the archive made. Nothing is written through them.
    links: HashSet<PathBuf>,
}

impl Unpacker<'_> {
    fn add_all(
        &mut self,
        archive: &mut Archive<UploadReader>,
        read_limit: &Cell<u64>,
    ) -> Result<()> {
        let mut entries = archive.entries().context(ACTION)?;
        loop {
            read_limit.set(MAX_HEADER_BYTES);
            let Some(entry) = entries.next() else {
                return Ok(());
            };
            let mut entry = entry.context("read the upload as a tar archive")?;
            read_limit.set(u64::MAX);
            let name = entry.path().context(ACTION)?.into_owned();
            self.add(&name, &mut entry)
                .context(format_args!("unpack {:.400}", name.to_string_lossy()))?;
        }
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<UploadReader>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let path = self.resolve(name)?;
        let mode = entry.header().mode()? & 0o7777;
        let modified = entry.header().mtime().unwrap_or_default();
        self.links.remove(&path);
        // The oldest format marks a folder only by its name.
        if kind == EntryType::Directory || kind.is_file() && entry.path_bytes().ends_with(b"/") {
            self.freezer.when_thawed(|| self.make_folder(&path, mode))?;
            self.folders.push((path, mode, modified));
            return Ok(());
        }
        if path == self.root {
            return Err(ErrorKind::IsADirectory.into());
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.write_file(&path, entry, mode, modified)
            }
            EntryType::Symlink => {
                self.links.insert(path.clone());
                self.freezer
                    .when_thawed(|| replace(&path, || symlink(&target, &path)))
            }
            EntryType::Link => self.make_hard_link(&path, &self.resolve(&target)?),
            EntryType::Fifo | EntryType::Char | EntryType::Block => self
                .freezer
                .when_thawed(|| make_node(&path, entry.header(), mode)),
            _ => Err(io::Error::other("its type is not supported")),
        }
    }

    /// Where an entry goes. An absolute name starts at `root` too.
    fn resolve(&self, name: &Path) -> io::Result<PathBuf> {
        let mut path = self.root.to_owned();
        for component in name.components() {
            if self.links.contains(&path) {
                return Err(io::Error::other("it lies behind a link in the archive"));
            }
            match component {
                Component::Normal(part) => path.push(part),
                Component::ParentDir => return Err(io::Error::other("its name holds `..`")),
                _ => {}
            }
        }
        Ok(path)
    }

    fn make_folder(&self, path: &Path, mode: u32) -> io::Result<()> {
        if path != self.root && fs::symlink_metadata(path).is_ok_and(|old| !old.is_dir()) {
            fs::remove_file(path)?;
        }
        fs::create_dir_all(path)?;
        let writable = Permissions::from_mode(mode | 0o700);
        ignore_permission_denied(fs::set_permissions(path, writable))
    }

    fn write_file(
        &self,
        path: &Path,
        entry: &mut Entry<UploadReader>,
        mode: u32,
        modified: u64,
    ) -> io::Result<()> {
        let mut extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
        if extensions.any(|extension| extension.key_bytes().starts_with(b"GNU.sparse.")) {
            return Err(io::Error::other(
                "sparse files are not supported in the pax format",
            ));
        }
        let replaces = fs::symlink_metadata(path).is_ok();
        let mut file = self
            .freezer
            .when_thawed(|| AtomicFile::create(path, replaces))?;
        let mut left = entry.size();
        let mut buffer = vec![0; left.min(MAX_CHUNK as u64) as usize];
        while left > 0 {
            let count = entry.read(&mut buffer)?;
            if count == 0 {
                return Err(io::Error::other("the archive ends within it"));
            }
            file = self.freezer.when_thawed(|| file.append(&buffer[..count]))?;
            left -= count as u64;
        }
        self.freezer.when_thawed(|| {
            file.commit(mode, modified.try_into().ok())?;
            // `commit` sets only the nine permission bits.
            if mode > 0o777 {
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
            Ok(())
        })
    }

    fn make_hard_link(&mut self, path: &Path, original: &Path) -> io::Result<()> {
        if fs::symlink_metadata(original)?.is_symlink() {
            self.links.insert(path.into());
        }
        // An archive that names a file twice links it to itself.
        if path == original {
            return Ok(());
        }
        self.freezer
            .when_thawed(|| replace(path, || fs::hard_link(original, path)))
    }

    /// Children come first, since a parent's mode may deny access to them.
    fn finish_folders(&self) -> Result<()> {
        for (path, mode, modified) in self.folders.iter().rev() {
            let time = UNIX_EPOCH.checked_add(Duration::from_secs(*modified));
            let finished = File::open(path).and_then(|folder| {
                folder.set_modified(time.unwrap_or(UNIX_EPOCH))?;
                folder.set_permissions(Permissions::from_mode(*mode))
            });
            ignore_permission_denied(finished)
                .context(format_args!("set the mode of {}", path.display()))?;
        }
        Ok(())
    }
}

fn make_node(path: &Path, header: &tar::Header, mode: u32) -> io::Result<()> {
    let kind = match header.entry_type() {
        EntryType::Char => FileType::CharacterDevice,
        EntryType::Block => FileType::BlockDevice,
        _ => FileType::Fifo,
    };
    let [major, minor] = [header.device_major(), header.device_minor()]
        .map(|number| number.ok().flatten().unwrap_or_default());
    let device = makedev(major, minor);
    replace(path, || {
        Ok(mknodat(CWD, path, kind, Mode::empty(), device)?)
    })?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Makes the parents of `path`, and has `make` put something in place of what is there.
fn replace(path: &Path, make: impl Fn() -> io::Result<()>) -> io::Result<()> {
    make_parents(path)?;
    match make() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(path)?;
            make()
        }
        made => made,
    }
}

/// A folder that belongs to another account, such as /tmp, keeps its mode and time.
fn ignore_permission_denied(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        other => other,
    }
}
