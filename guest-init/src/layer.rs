//! Sends what a step of a template's build has changed, as a tar with OCI whiteouts.
//!
//! It is read from the overlay's upper folder, which holds nothing but changes.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{lgetxattr, llistxattr, major, minor};
use spacelet_protocol::{CHUNK, Reply};
use tar::{Builder, EntryType, Header, HeaderMode};

use crate::connection::Connection;
use crate::error::{Context, Result};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// Linux's limit on a value, and on the list of names.
const LONGEST_ATTRIBUTE: usize = 64 << 10;
/// File times move in ticks, and a write within the same tick would go unnoticed.
const TICK: Duration = Duration::from_millis(20);

/// Parents come before their children.
type Listing = BTreeMap<PathBuf, Entry>;

pub struct Upper {
    folder: File,
    sent: Listing,
}

struct Entry {
    metadata: Metadata,
    is_opaque: bool,
}

impl Entry {
    fn stamp(&self) -> (u64, i64, i64) {
        let it = &self.metadata;
        (it.ino(), it.ctime(), it.ctime_nsec())
    }
}

impl Upper {
    /// What is there now, from the boot, belongs to no layer.
    pub fn new(folder: File) -> Result<Self> {
        let mut upper = Self {
            folder,
            sent: Listing::new(),
        };
        upper.sent = upper.list().context("list the changed files")?;
        Ok(upper)
    }

    pub fn send(&mut self, connection: &mut Connection) -> Result<()> {
        let now = self.list().context("list the changed files")?;
        let mut tar = Builder::new(BufWriter::with_capacity(CHUNK, Chunks(connection)));
        let mut names = HashMap::new();
        // All that is in a folder that has become opaque must be said again.
        let mut renewed: Option<&Path> = None;
        for (path, entry) in &now {
            let before = self.sent.get(path);
            renewed = renewed.filter(|folder| path.starts_with(folder));
            let hides = entry.is_opaque && !before.is_some_and(|it| it.is_opaque);
            if hides || renewed.is_some() || before.map(Entry::stamp) != Some(entry.stamp()) {
                (self.append(&mut tar, path, &entry.metadata, &mut names))
                    .context(format_args!("keep /{}", path.display()))?;
            }
            if hides {
                append_mark(&mut tar, &path.join(OPAQUE)).context("send a layer")?;
                renewed.get_or_insert(path);
            }
        }
        let is_folder = |path: &Path| now.get(path).is_some_and(|it| it.metadata.is_dir());
        (self.sent.keys().filter(|path| !now.contains_key(*path)))
            .filter(|path| {
                path.parent()
                    .is_some_and(|it| it == Path::new("") || is_folder(it))
            })
            .try_for_each(|path| append_mark(&mut tar, &whiteout_of(path)))
            .and_then(|()| tar.into_inner()?.flush())
            .context("send a layer")?;
        self.sent = now;
        Ok(())
    }

    fn locate(&self, path: &Path) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}/", self.folder.as_raw_fd())).join(path)
    }

    fn list(&self) -> io::Result<Listing> {
        let (mut listing, mut folders) = (Listing::new(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            for child in fs::read_dir(self.locate(&folder))? {
                let child = child?;
                let (path, metadata) = (folder.join(child.file_name()), child.metadata()?);
                let mut mark = [0];
                if metadata.is_dir() {
                    let _ = lgetxattr(child.path(), "trusted.overlay.opaque", &mut mark);
                    folders.push(path.clone());
                }
                let is_opaque = mark == *b"y";
                listing.insert(
                    path,
                    Entry {
                        metadata,
                        is_opaque,
                    },
                );
            }
        }
        std::thread::sleep(TICK);
        Ok(listing)
    }

    /// `names` has the first name of each file with several.
    fn append<'a>(
        &self,
        tar: &mut Builder<impl Write>,
        path: &'a Path,
        metadata: &Metadata,
        names: &mut HashMap<u64, &'a Path>,
    ) -> io::Result<()> {
        let (kind, source) = (metadata.file_type(), self.locate(path));
        if kind.is_socket() {
            return Ok(());
        }
        if kind.is_char_device() && metadata.rdev() == 0 {
            return append_mark(tar, &whiteout_of(path));
        }
        if (path.file_name()).is_some_and(|name| name.as_bytes().starts_with(WHITEOUT.as_bytes())) {
            return Err(io::Error::other(
                "images reserve names that start with .wh.",
            ));
        }
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(metadata, HeaderMode::Complete);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().max(0) as u64);
        header.set_device_major(major(metadata.rdev()))?;
        header.set_device_minor(minor(metadata.rdev()))?;
        if !kind.is_dir() && metadata.nlink() > 1 {
            let first = *names.entry(metadata.ino()).or_insert(path);
            if first != path {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return tar.append_link(&mut header, path, first);
            }
        }
        let attributes = attributes(&source)?;
        tar.append_pax_extensions(attributes.iter().map(|(name, value)| (&**name, &**value)))?;
        if kind.is_symlink() {
            append_symlink(tar, header, path, fs::read_link(source)?.as_os_str())
        } else if kind.is_file() {
            tar.append_data(&mut header, path, File::open(source)?.take(metadata.len()))
        } else {
            tar.append_data(&mut header, path, io::empty())
        }
    }
}

/// The library's own way would tidy a short target, and so change it.
fn append_symlink(
    tar: &mut Builder<impl Write>,
    mut header: Header,
    path: &Path,
    target: &OsStr,
) -> io::Result<()> {
    match header.set_link_name_literal(target.as_bytes()) {
        Ok(()) => tar.append_data(&mut header, path, io::empty()),
        Err(_) => tar.append_link(&mut header, path, target),
    }
}

/// As PAX records.
fn attributes(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    if llistxattr(path, &mut [0_u8; 0])? == 0 {
        return Ok(Vec::new());
    }
    let (mut names, mut value) = (vec![0; LONGEST_ATTRIBUTE], vec![0; LONGEST_ATTRIBUTE]);
    let length = llistxattr(path, &mut names[..])?;
    (names[..length].split(|&byte| byte == 0))
        .filter_map(|name| str::from_utf8(name).ok())
        .filter(|name| !name.is_empty() && !name.starts_with("trusted.overlay."))
        .map(|name| {
            let length = lgetxattr(path, name, &mut value[..])?;
            Ok((format!("SCHILY.xattr.{name}"), value[..length].to_vec()))
        })
        .collect()
}

fn whiteout_of(path: &Path) -> PathBuf {
    let mut name = OsString::from(WHITEOUT);
    name.push(path.file_name().unwrap_or_default());
    path.with_file_name(name)
}

fn append_mark(tar: &mut Builder<impl Write>, path: &Path) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    tar.append_data(&mut header, path, io::empty())
}

struct Chunks<'a>(&'a mut Connection);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        self.0.send(&Reply::Data(chunk.to_vec().into()))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
