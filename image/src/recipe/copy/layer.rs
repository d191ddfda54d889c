//! Writing a copy as a tar layer.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use tar::{Builder, EntryType, Header};

use super::context::{Context, Entry};
use super::lookup::Lookup;
use super::request::Copy;
use crate::error::{Context as _, Error};
use crate::recipe::dialect::Dialect;

impl Copy {
    /// Writes an uncompressed tar layer. The target and its parents are left out if `image` has
    /// them already.
    pub fn write_layer(&self, context: &Path, image: &dyn Lookup, out: File) -> Result<(), Error> {
        let mut layer = LayerWriter {
            copy: self,
            image,
            tar: Builder::new(BufWriter::new(out)),
        };
        if self.reads_context() {
            layer.add_sources(Context::open(context, self)?)?;
        } else {
            layer.add_target_folder()?;
        }
        layer
            .tar
            .into_inner()
            .and_then(|mut out| out.flush())
            .context("write the layer for", Path::new(&self.target))
    }
}

struct LayerWriter<'a> {
    copy: &'a Copy,
    image: &'a dyn Lookup,
    tar: Builder<BufWriter<File>>,
}

impl LayerWriter<'_> {
    fn add_sources(&mut self, mut context: Context) -> Result<(), Error> {
        let copy = self.copy;
        let sources = context.sources()?;
        let target = Path::new(&copy.target);
        let into_folder = copy.into_folder
            || self.has_folder(target)
            || sources.iter().all(|source| source.entry.metadata.is_dir());
        if !into_folder && sources.len() > 1 {
            return Err(copy.error(format!(
                "several files need a folder as their target; write {}/",
                copy.target
            )));
        }
        if !into_folder {
            self.add_parents()?;
        } else if !sources.is_empty() {
            self.add_target_folder()?;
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
            for (name, entry) in source.descendants() {
                self.add(&context, entry, &target.join(name), owner)?;
            }
        }
        Ok(())
    }

    fn has_folder(&self, path: &Path) -> bool {
        path == Path::new("/") || self.image.is_folder(path)
    }

    fn owner(&self) -> Result<(u32, u32), Error> {
        self.copy
            .owner
            .resolve(self.image)
            .map_err(|problem| self.copy.error(problem))
    }

    fn add_target_folder(&mut self) -> Result<(), Error> {
        let target = Path::new(&self.copy.target);
        if self.has_folder(target) {
            return Ok(());
        }
        if self.image.read(target).is_some() {
            return Err(self
                .copy
                .error(format!("{target:?} is a file in the image, not a folder")));
        }
        self.add_parents()?;
        self.add_folder(target)
    }

    /// Adds the target's missing parents with the copy's owner, as Docker does. Parents that a layer
    /// leaves out belong to root.
    fn add_parents(&mut self) -> Result<(), Error> {
        if self.owner()? == (0, 0) {
            return Ok(());
        }
        let is_missing = |path: &&Path| {
            !self.has_folder(path) && !self.image.is_link(path) && self.image.read(path).is_none()
        };
        let missing = Vec::from_iter(
            Path::new(&self.copy.target)
                .ancestors()
                .skip(1)
                .take_while(is_missing),
        );
        missing
            .into_iter()
            .rev()
            .try_for_each(|path| self.add_folder(path))
    }

    fn add_folder(&mut self, path: &Path) -> Result<(), Error> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut header = new_header(EntryType::Directory, 0o755, self.owner()?, now);
        let name = self.member_name(path)?;
        self.tar
            .append_data(&mut header, name, io::empty())
            .context("write the layer for", path)
    }

    fn add(
        &mut self,
        context: &Context,
        entry: &Entry,
        path: &Path,
        owner: (u32, u32),
    ) -> Result<(), Error> {
        let name = self.member_name(path)?;
        let metadata = &entry.metadata;
        let source = context.host_path(entry);
        let mode = self.copy.mode.unwrap_or(metadata.mode() & 0o7777);
        let mtime = metadata.mtime().try_into().unwrap_or(0);
        if metadata.is_symlink() {
            let link = fs::read_link(&source).context("read", &source)?;
            let mut header = new_header(EntryType::Symlink, 0o777, owner, mtime);
            // `append_link` would normalize a short target, which can change its meaning.
            let added = match header.set_link_name_literal(link.as_os_str().as_bytes()) {
                Ok(()) => self.tar.append_data(&mut header, name, io::empty()),
                Err(_) => self.tar.append_link(&mut header, name, link),
            };
            return added.context("copy", &source);
        }
        if metadata.is_dir() {
            // Docker resets an existing folder's owner and mode. A TOML recipe must not, since its
            // files belong to the sandbox's user.
            if self.has_folder(path)
                && (self.copy.dialect == Dialect::Toml || self.image.is_link(path))
            {
                return Ok(());
            }
            let mut header = new_header(EntryType::Directory, mode, owner, mtime);
            return self
                .tar
                .append_data(&mut header, name, io::empty())
                .context("copy", &source);
        }
        if self.has_folder(path) {
            return Err(self
                .copy
                .error(format!("a file cannot replace the image's folder {path:?}")));
        }
        let mut header = new_header(EntryType::Regular, mode, owner, mtime);
        header.set_size(metadata.len());
        let mut file = context.read(entry)?.take(metadata.len());
        self.tar
            .append_data(&mut header, name, &mut file)
            .context("copy", &source)?;
        if file.limit() != 0 {
            return Err(self
                .copy
                .error(format!("{:?} changed while it was copied", entry.path)));
        }
        Ok(())
    }

    /// A path of the image, as the name of a tar member.
    fn member_name(&self, path: &Path) -> Result<PathBuf, Error> {
        if path.iter().any(|part| part.as_bytes().starts_with(b".wh.")) {
            return Err(self.copy.error(format!(
                "{path:?} cannot be in an image, where a name that starts with .wh. marks a deletion"
            )));
        }
        Ok(path.iter().skip(1).collect())
    }
}

fn new_header(kind: EntryType, mode: u32, (uid, gid): (u32, u32), mtime: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header.set_mtime(mtime);
    header.set_size(0);
    header
}
