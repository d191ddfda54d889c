//! Sends what a step of a template's build has changed, as a tar with OCI whiteouts.
//!
//! The layer is read from the overlay's upper folder, which holds nothing but changes.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{lgetxattr, major, minor};
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::control::Response;
use tar::{Builder, EntryType, Header, HeaderMode};

use crate::connection::ControlConnection;
use crate::error::{Context, Result};
use crate::files::xattr;

const WHITEOUT_PREFIX: &str = ".wh.";
const OPAQUE_MARKER: &str = ".wh..wh..opq";
/// File times move in ticks, and a write within the same tick would go unnoticed.
const FILE_CLOCK_TICK: Duration = Duration::from_millis(20);

/// Parents come before their children.
type Listing = BTreeMap<PathBuf, Entry>;

/// The overlay's upper folder, and what it held when the last layer was sent.
pub struct UpperDir {
    folder: File,
    sent: Listing,
}

struct Entry {
    metadata: Metadata,
    is_opaque: bool,
}

impl Entry {
    fn version(&self) -> (u64, i64, i64) {
        (
            self.metadata.ino(),
            self.metadata.ctime(),
            self.metadata.ctime_nsec(),
        )
    }
}

impl UpperDir {
    /// The files that the boot has written so far belong to no layer.
    pub fn new(folder: File) -> Result<Self> {
        let mut upper = Self {
            folder,
            sent: Listing::new(),
        };
        upper.sent = upper
            .list(Path::new(""))
            .context("list the changed files")?;
        Ok(upper)
    }

    /// Sends what has changed below `top`, which is relative to the root.
    pub fn send_layer(&mut self, top: &Path, connection: &mut ControlConnection) -> Result<()> {
        let current = self.list(top).context("list the changed files")?;
        let mut tar = Builder::new(BufWriter::with_capacity(MAX_CHUNK, DataWriter(connection)));
        let mut first_names = HashMap::new();
        // Everything inside a folder that has become opaque must be sent again.
        let mut opaque_folder: Option<&Path> = None;
        for (path, entry) in &current {
            let before = self.sent.get(path);
            opaque_folder = opaque_folder.filter(|folder| path.starts_with(folder));
            let became_opaque = entry.is_opaque && !before.is_some_and(|old| old.is_opaque);
            if became_opaque
                || opaque_folder.is_some()
                || before.map(Entry::version) != Some(entry.version())
            {
                self.append(&mut tar, path, &entry.metadata, &mut first_names)
                    .context(format_args!("keep /{}", path.display()))?;
            }
            if became_opaque {
                append_marker(&mut tar, &path.join(OPAQUE_MARKER)).context("send a layer")?;
                opaque_folder.get_or_insert(path);
            }
        }
        let is_folder = |path: &Path| {
            current
                .get(path)
                .is_some_and(|entry| entry.metadata.is_dir())
        };
        self.sent
            .keys()
            .filter(|path| is_below(path, top) && !current.contains_key(*path))
            .filter(|path| {
                path.parent()
                    .is_some_and(|parent| parent == top || is_folder(parent))
            })
            .try_for_each(|path| append_marker(&mut tar, &whiteout_of(path)))
            .and_then(|()| tar.into_inner()?.flush())
            .context("send a layer")?;
        self.sent.retain(|path, _| !is_below(path, top));
        self.sent.extend(current);
        Ok(())
    }

    fn real_path(&self, path: &Path) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}/", self.folder.as_raw_fd())).join(path)
    }

    fn list(&self, top: &Path) -> io::Result<Listing> {
        let mut listing = Listing::new();
        let mut folders = Vec::from_iter(self.real_path(top).is_dir().then(|| top.to_owned()));
        while let Some(folder) = folders.pop() {
            for child in fs::read_dir(self.real_path(&folder))? {
                let child = child?;
                let path = folder.join(child.file_name());
                if !is_below(&path, top) {
                    continue;
                }
                let metadata = child.metadata()?;
                let mut opaque_xattr = [0];
                if metadata.is_dir() {
                    let _ = lgetxattr(child.path(), "trusted.overlay.opaque", &mut opaque_xattr);
                    folders.push(path.clone());
                }
                listing.insert(
                    path,
                    Entry {
                        metadata,
                        is_opaque: opaque_xattr == *b"y",
                    },
                );
            }
        }
        std::thread::sleep(FILE_CLOCK_TICK);
        Ok(listing)
    }

    /// `first_names` maps the inode of each file with several hard links to the first path sent for
    /// it.
    fn append<'a>(
        &self,
        tar: &mut Builder<impl Write>,
        path: &'a Path,
        metadata: &Metadata,
        first_names: &mut HashMap<u64, &'a Path>,
    ) -> io::Result<()> {
        let kind = metadata.file_type();
        let source = self.real_path(path);
        if kind.is_socket() {
            return Ok(());
        }
        if kind.is_char_device() && metadata.rdev() == 0 {
            return append_marker(tar, &whiteout_of(path));
        }
        if path
            .file_name()
            .is_some_and(|name| name.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes()))
        {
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
            let first = *first_names.entry(metadata.ino()).or_insert(path);
            if first != path {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return tar.append_link(&mut header, path, first);
            }
        }
        append_xattrs(tar, &source)?;
        if kind.is_symlink() {
            append_symlink(tar, header, path, fs::read_link(source)?.as_os_str())
        } else if kind.is_file() {
            tar.append_data(&mut header, path, File::open(source)?.take(metadata.len()))
        } else {
            tar.append_data(&mut header, path, io::empty())
        }
    }
}

/// `/proc` holds the files of mounts, which belong to no step's layer.
fn is_below(path: &Path, top: &Path) -> bool {
    path.starts_with(top) && path.starts_with("proc") == top.starts_with("proc")
}

/// `append_link` would normalize a short target, and so change it.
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

/// Appends the extended attributes of `source` as PAX records, apart from the overlay's own.
fn append_xattrs(tar: &mut Builder<impl Write>, source: &Path) -> io::Result<()> {
    let is_wanted =
        |name: &[u8]| str::from_utf8(name).is_ok() && !name.starts_with(b"trusted.overlay.");
    let records: Vec<_> = xattr::read(source, is_wanted)?
        .into_iter()
        .map(|(name, value)| {
            (
                format!("SCHILY.xattr.{}", String::from_utf8_lossy(&name)),
                value,
            )
        })
        .collect();
    tar.append_pax_extensions(
        records
            .iter()
            .map(|(key, value)| (key.as_str(), &value[..])),
    )
}

fn whiteout_of(path: &Path) -> PathBuf {
    let mut name = OsString::from(WHITEOUT_PREFIX);
    name.push(path.file_name().unwrap_or_default());
    path.with_file_name(name)
}

fn append_marker(tar: &mut Builder<impl Write>, path: &Path) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    tar.append_data(&mut header, path, io::empty())
}

/// Sends what is written to it as `Data` replies.
struct DataWriter<'a>(&'a mut ControlConnection);

impl Write for DataWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(MAX_CHUNK)];
        self.0
            .send(&Response::Data(chunk.to_vec().into()))
            .map_err(io::Error::other)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
