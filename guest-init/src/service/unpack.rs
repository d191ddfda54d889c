//! Unpacks a tar archive that the host sends. Each file appears whole, or stays as it was.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Cursor, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use spacelet_protocol::CHUNK;
use spacelet_protocol::service::{Answer, Call};
use tar::{Archive, Entry, EntryType};

use super::line::Line;
use crate::error::{Context, Result};
use crate::files::Draft;
use crate::freezer::Freezer;

const ACTION: &str = "unpack the archive";
/// The parser holds all of one entry's headers in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub fn unpack(root: &Path, line: &mut Line, freezer: &Freezer) -> Result<()> {
    freezer
        .outside(|| fs::create_dir_all(root))
        .context(format_args!("make {}", root.display()))?;
    line.send(&Answer::Done)?;
    let allowance = Cell::new(0);
    let mut archive = Archive::new(Incoming {
        line,
        chunk: Cursor::default(),
        has_data: false,
        has_ended: false,
        allowance: &allowance,
    });
    let mut unpacker = Unpacker {
        root,
        freezer,
        folders: Vec::new(),
        links: HashSet::new(),
    };
    let unpacked = unpacker.add_all(&mut archive, &allowance);
    unpacked.and(freezer.outside(|| unpacker.finish_folders()))?;
    // Padding follows the archive's end.
    allowance.set(u64::MAX);
    io::copy(&mut archive.into_inner(), &mut io::sink()).context(ACTION)?;
    Ok(())
}

/// The bytes of the host's `Data` calls.
struct Incoming<'a> {
    line: &'a mut Line,
    chunk: Cursor<Vec<u8>>,
    has_data: bool,
    has_ended: bool,
    /// How many more bytes may be read.
    allowance: &'a Cell<u64>,
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 && !self.has_ended {
            match self.line.receive() {
                Ok(Call::Data(bytes)) => self.chunk = Cursor::new(bytes.into_vec()),
                Ok(Call::DataEnd) if self.has_data => self.has_ended = true,
                Ok(Call::DataEnd) => return Err(io::Error::other("it is empty")),
                _ => return Err(io::Error::other("the upload broke off")),
            }
            self.has_data = true;
        }
        let count = self.chunk.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        let left = left.ok_or_else(|| io::Error::other("an entry's headers are over 1 MiB"))?;
        self.allowance.set(left);
        Ok(count)
    }
}

struct Unpacker<'a> {
    root: &'a Path,
    freezer: &'a Freezer,
    /// Each with its mode and time, which are set once its entries are there.
    folders: Vec<(PathBuf, u32, u64)>,
    /// The symbolic links that the archive made. Nothing is written through them.
    links: HashSet<PathBuf>,
}

impl Unpacker<'_> {
    fn add_all(&mut self, archive: &mut Archive<Incoming>, allowance: &Cell<u64>) -> Result<()> {
        let mut entries = archive.entries().context(ACTION)?;
        loop {
            allowance.set(MAX_HEADER_BYTES);
            let Some(entry) = entries.next() else {
                return Ok(());
            };
            let mut entry = entry.context("read the upload as a tar archive")?;
            allowance.set(u64::MAX);
            let name = entry.path().context(ACTION)?.into_owned();
            self.add(&name, &mut entry)
                .context(format_args!("unpack {:.400}", name.to_string_lossy()))?;
        }
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<Incoming>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let path = self.resolve(name)?;
        let mode = entry.header().mode()? & 0o7777;
        let modified = entry.header().mtime().unwrap_or_default();
        let freezer = self.freezer;
        self.links.remove(&path);
        // The oldest format marks a folder only by its name.
        if kind == EntryType::Directory || kind.is_file() && entry.path_bytes().ends_with(b"/") {
            freezer.outside(|| self.make_folder(&path, mode))?;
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
                freezer.outside(|| replace(&path, || symlink(&target, &path)))
            }
            EntryType::Link => self.make_hard_link(&path, &self.resolve(&target)?),
            EntryType::Fifo | EntryType::Char | EntryType::Block => {
                freezer.outside(|| make_node(&path, entry.header(), mode))
            }
            _ => Err(io::Error::other("its type is not supported")),
        }
    }

    /// An absolute name counts from the root too.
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
        ignore_denial(fs::set_permissions(path, writable))
    }

    fn write_file(
        &self,
        path: &Path,
        entry: &mut Entry<Incoming>,
        mode: u32,
        modified: u64,
    ) -> io::Result<()> {
        let mut extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
        if extensions.any(|extension| extension.key_bytes().starts_with(b"GNU.sparse.")) {
            return Err(io::Error::other(
                "sparse files are not supported in the pax format",
            ));
        }
        let freezer = self.freezer;
        let replaces = fs::symlink_metadata(path).is_ok();
        let mut draft = freezer.outside(|| Draft::beside(path, replaces))?;
        let mut left = entry.size();
        let mut buffer = vec![0; left.min(CHUNK as u64) as usize];
        while left > 0 {
            let count = entry.read(&mut buffer)?;
            if count == 0 {
                return Err(io::Error::other("the archive ends within it"));
            }
            draft = freezer.outside(|| draft.append(&buffer[..count]))?;
            left -= count as u64;
        }
        freezer.outside(|| {
            draft.publish(path, mode, modified.try_into().ok())?;
            // A draft takes only the permission bits.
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
            .outside(|| replace(path, || fs::hard_link(original, path)))
    }

    /// Children come first, since a parent's mode may shut them off.
    fn finish_folders(&self) -> Result<()> {
        for (path, mode, modified) in self.folders.iter().rev() {
            let time = UNIX_EPOCH.checked_add(Duration::from_secs(*modified));
            let finished = File::open(path).and_then(|folder| {
                folder.set_modified(time.unwrap_or(UNIX_EPOCH))?;
                folder.set_permissions(Permissions::from_mode(*mode))
            });
            ignore_denial(finished).context(format_args!("set the mode of {}", path.display()))?;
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
    path.parent().map(fs::create_dir_all).transpose()?;
    match make() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(path)?;
            make()
        }
        made => made,
    }
}

/// A folder that belongs to another account, such as /tmp, keeps its mode and time.
fn ignore_denial(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        other => other,
    }
}
