//! Files from the host, as a layer.

mod context;
mod owner;
mod pattern;

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use self::context::{Context, Entry, Source};
pub(super) use self::owner::{Owner, STAND_IN};
use super::Place;
use super::instruction::Dialect;
use crate::Error;
use crate::error::Context as _;

/// Answers about the image so far. Paths are absolute, and links are followed within the image.
pub trait Lookup {
    /// Whether there is a folder here.
    fn is_folder(&self, path: &Path) -> bool;
    /// Whether the last name itself is a symbolic link.
    fn is_link(&self, path: &Path) -> bool;
    /// The contents of the file here.
    fn read(&self, path: &Path) -> Option<Vec<u8>>;
}

/// A step that copies files from a folder of the host, the build's context.
#[derive(Clone, Debug)]
pub struct Copy {
    /// With none, the step only makes its target folder.
    pub(super) sources: Vec<String>,
    /// Absolute, without `.` and `..`.
    pub(super) target: String,
    /// The target was written as a folder.
    pub(super) into_folder: bool,
    pub(super) owner: Owner,
    pub(super) mode: Option<u32>,
    pub(super) dialect: Dialect,
    pub(super) place: Place,
}

impl Copy {
    pub(super) fn folder(path: &str, owner: Owner, place: &Place) -> Self {
        Self {
            sources: Vec::new(),
            target: path.to_owned(),
            into_folder: true,
            owner,
            mode: None,
            dialect: Dialect::Docker,
            place: place.clone(),
        }
    }

    /// Whether it reads the context at all. A step that makes the working folder does not.
    pub fn reads_context(&self) -> bool {
        !self.sources.is_empty()
    }

    /// Changes with names, contents, modes, link targets and options, but not with mtimes or the
    /// context's location.
    pub fn fingerprint(&self, context: &Path) -> Result<[u8; 32], Error> {
        let mut hash = Sha256::new();
        let mut add = |bytes: &[u8]| {
            hash.update((bytes.len() as u64).to_le_bytes());
            hash.update(bytes);
        };
        add(self.target.as_bytes());
        add(&[
            self.into_folder,
            self.reads_context(),
            self.dialect == Dialect::Docker,
        ]
        .map(u8::from));
        add(&self.mode.unwrap_or(u32::MAX).to_le_bytes());
        add(match &self.owner {
            Owner::Root => b":root",
            Owner::Usual => b":usual",
            Owner::Named(name) | Owner::Awaited(name) => name.as_bytes(),
        });
        if self.reads_context() {
            let mut context = Context::open(context, self)?;
            for source in context.sources()? {
                // No name has a leading slash, so this marks where a source starts.
                add(b"/");
                for (name, entry) in std::iter::once((Path::new(&source.name), &source.entry))
                    .chain(contents(&source))
                {
                    add(name.as_os_str().as_bytes());
                    // The context's own mode belongs to its location, and is never copied.
                    let is_top_folder = entry.metadata.is_dir() && entry.path == source.entry.path;
                    add(&if is_top_folder {
                        0
                    } else {
                        entry.metadata.mode()
                    }
                    .to_le_bytes());
                    add(&digest(&context, entry)?);
                }
            }
        }
        Ok(hash.finalize().into())
    }

    /// Writes an uncompressed tar layer. It leaves alone the target and its parents, where `image` has them.
    pub fn write_layer(&self, context: &Path, image: &dyn Lookup, out: File) -> Result<(), Error> {
        let mut layer = Layer {
            copy: self,
            image,
            tar: Builder::new(BufWriter::new(out)),
        };
        let target = Path::new(&self.target);
        if self.reads_context() {
            layer.add_sources(Context::open(context, self)?)?;
        } else {
            layer.add_target_folder()?;
        }
        let written = layer.tar.into_inner().and_then(|mut out| out.flush());
        written.context("write the layer for", target)
    }
}

pub(super) fn parse_mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text, 8).ok();
    mode.filter(|&mode| mode <= 0o7777 && !text.starts_with('+'))
        .ok_or_else(|| {
            format!("COPY --chmod={text} is not supported; give an octal mode, such as 755")
        })
}

/// What a folder holds, by paths from that folder.
fn contents(source: &Source) -> impl Iterator<Item = (&Path, &Entry)> {
    let top = &source.entry.path;
    (source.contents.iter())
        .map(move |entry| (entry.path.strip_prefix(top).unwrap_or(&entry.path), entry))
}

fn digest(context: &Context, entry: &Entry) -> Result<[u8; 32], Error> {
    let (mut hash, path) = (Sha256::new(), context.host_path(entry));
    if entry.metadata.is_file() {
        io::copy(
            &mut context.read(entry)?.take(entry.metadata.len()),
            &mut hash,
        )
        .context("read", &path)?;
    } else if entry.metadata.is_symlink() {
        hash.update(
            fs::read_link(&path)
                .context("read", &path)?
                .as_os_str()
                .as_bytes(),
        );
    }
    Ok(hash.finalize().into())
}

struct Layer<'a> {
    copy: &'a Copy,
    image: &'a dyn Lookup,
    tar: Builder<BufWriter<File>>,
}

impl Layer<'_> {
    fn add_sources(&mut self, mut context: Context) -> Result<(), Error> {
        let (copy, sources) = (self.copy, context.sources()?);
        let target = Path::new(&copy.target);
        let into_folder = copy.into_folder
            || self.has_folder(target)
            || sources.iter().all(|source| source.entry.metadata.is_dir());
        if !into_folder && sources.len() > 1 {
            let problem = format!(
                "several files need a folder as their target; write {}/",
                copy.target
            );
            return Err(copy.place.fault(problem));
        }
        match (sources.is_empty(), into_folder) {
            (true, _) => {}
            (false, true) => self.add_target_folder()?,
            (false, false) => self.add_parents()?,
        }
        let owner = self.owner()?;
        for source in &sources {
            if !source.entry.metadata.is_dir() {
                let path = if into_folder {
                    target.join(&source.name)
                } else {
                    target.to_owned()
                };
                self.add(&context, &source.entry, &path, owner)?;
            }
            for (name, entry) in contents(source) {
                self.add(&context, entry, &target.join(name), owner)?;
            }
        }
        Ok(())
    }

    fn has_folder(&self, path: &Path) -> bool {
        path == Path::new("/") || self.image.is_folder(path)
    }

    fn owner(&self) -> Result<(u32, u32), Error> {
        (self.copy.owner.resolve(self.image)).map_err(|problem| self.copy.place.fault(problem))
    }

    fn add_target_folder(&mut self) -> Result<(), Error> {
        let target = Path::new(&self.copy.target);
        if self.has_folder(target) {
            return Ok(());
        }
        if self.image.read(target).is_some() {
            return Err(self
                .copy
                .place
                .fault(format!("{target:?} is a file in the image, not a folder")));
        }
        self.add_parents()?;
        self.add_folder(target)
    }

    /// Those that are missing get the copy's owner, as in Docker. Unnamed, they would be root's.
    fn add_parents(&mut self) -> Result<(), Error> {
        if self.owner()? == (0, 0) {
            return Ok(());
        }
        let is_missing = |path: &&Path| {
            !self.has_folder(path) && !self.image.is_link(path) && self.image.read(path).is_none()
        };
        let parents = Path::new(&self.copy.target).ancestors().skip(1);
        let missing = Vec::from_iter(parents.take_while(is_missing));
        (missing.into_iter().rev()).try_for_each(|path| self.add_folder(path))
    }

    fn add_folder(&mut self, path: &Path) -> Result<(), Error> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut header = header(EntryType::Directory, 0o755, self.owner()?, now);
        let name = self.name(path)?;
        (self.tar.append_data(&mut header, name, io::empty())).context("write the layer for", path)
    }

    fn add(
        &mut self,
        context: &Context,
        entry: &Entry,
        path: &Path,
        owner: (u32, u32),
    ) -> Result<(), Error> {
        let (name, metadata, source) =
            (self.name(path)?, &entry.metadata, context.host_path(entry));
        let mode = self.copy.mode.unwrap_or(metadata.mode() & 0o7777);
        let mtime = metadata.mtime().try_into().unwrap_or(0);
        if metadata.is_symlink() {
            let link = fs::read_link(&source).context("read", &source)?;
            let mut header = header(EntryType::Symlink, 0o777, owner, mtime);
            // `append_link` would tidy a short target, which can change its meaning.
            let added = match header.set_link_name_literal(link.as_os_str().as_bytes()) {
                Ok(()) => self.tar.append_data(&mut header, name, io::empty()),
                Err(_) => self.tar.append_link(&mut header, name, link),
            };
            return added.context("copy", &source);
        }
        match (metadata.is_dir(), self.has_folder(path)) {
            // Docker resets its owner and mode. A recipe's files must not give away the image's folders.
            (true, true) if self.copy.dialect == Dialect::Toml || self.image.is_link(path) => {
                Ok(())
            }
            (true, _) => {
                let mut header = header(EntryType::Directory, mode, owner, mtime);
                (self.tar.append_data(&mut header, name, io::empty())).context("copy", &source)
            }
            (false, true) => Err(self
                .copy
                .place
                .fault(format!("a file cannot replace the image's folder {path:?}"))),
            (false, false) => {
                let mut header = header(EntryType::Regular, mode, owner, mtime);
                header.set_size(metadata.len());
                let mut file = context.read(entry)?.take(metadata.len());
                (self.tar.append_data(&mut header, name, &mut file)).context("copy", &source)?;
                match file.limit() {
                    0 => Ok(()),
                    _ => Err(self
                        .copy
                        .place
                        .fault(format!("{:?} changed while it was copied", entry.path))),
                }
            }
        }
    }

    /// A path of the image, as an entry's name.
    fn name(&self, path: &Path) -> Result<PathBuf, Error> {
        if path.iter().any(|part| part.as_bytes().starts_with(b".wh.")) {
            let problem = format!(
                "{path:?} cannot be in an image, where a name that starts with .wh. marks a deletion"
            );
            return Err(self.copy.place.fault(problem));
        }
        Ok(path.iter().skip(1).collect())
    }
}

fn header(kind: EntryType, mode: u32, (uid, gid): (u32, u32), mtime: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header.set_mtime(mtime);
    header.set_size(0);
    header
}
