//! Writing a copy as a tar layer.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::files::Files;
use super::lookup::Lookup;
use super::owner::Owner;
use super::request::Copy;
use super::source::Source;
use crate::error::Error;
use crate::recipe::dialect::Dialect;
use crate::tree::{Content, Entry, Metadata, TarWriter};

impl Copy {
    /// Writes an uncompressed tar layer. The target and its parents are left out if `image` has
    /// them already. Archives are unpacked in the folder `scratch`.
    pub fn write_layer(
        &self,
        mut files: Files,
        image: &dyn Lookup,
        scratch: &Path,
        out: File,
    ) -> Result<(), Error> {
        for source in &mut files.0 {
            self.unpack(source, scratch)?;
        }
        let mut layer = LayerWriter {
            copy: self,
            image,
            owner: self
                .owner
                .resolve(image)
                .map_err(|problem| self.error(problem))?,
            new_folders: HashSet::new(),
            tar: TarWriter::new(BufWriter::new(out)),
        };
        let target = Path::new(&self.target);
        if self.only_makes_folder() {
            layer.make_folder(target)?;
        } else {
            layer.add_sources(&files.0)?;
        }
        layer
            .tar
            .finish()
            .map_err(|cause| self.write_error(target, &cause))
    }

    fn write_error(&self, path: &Path, cause: &io::Error) -> Error {
        self.error(format!("cannot copy to {path:?}: {cause}"))
    }
}

struct LayerWriter<'a> {
    copy: &'a Copy,
    image: &'a dyn Lookup,
    /// Of the folders that the copy makes, and of its files unless they keep theirs.
    owner: (u32, u32),
    new_folders: HashSet<PathBuf>,
    tar: TarWriter<BufWriter<File>>,
}

impl LayerWriter<'_> {
    fn add_sources(&mut self, sources: &[Source]) -> Result<(), Error> {
        let copy = self.copy;
        let target = Path::new(&copy.target);
        let into_folder = copy.into_folder
            || copy.keeps_parents
            || self.has_folder(target)
            || sources.iter().all(|source| source.listing.top.is_folder());
        if !into_folder && sources.len() > 1 {
            return Err(copy.error(format!(
                "several files need a folder as their target; write {}/",
                copy.target
            )));
        }
        for Source { name, listing, .. } in sources {
            let is_folder = listing.top.is_folder();
            let has_name = if is_folder {
                copy.keeps_parents
            } else {
                into_folder
            };
            let path = if has_name && name != Path::new("") {
                self.make_folder(target)?;
                target.join(name)
            } else {
                target.to_owned()
            };
            // As in Docker, a new folder is like its source unless it was written with a slash.
            let is_like_source = copy.dialect == Dialect::Docker && (has_name || !copy.into_folder);
            if !is_folder || (is_like_source && self.is_missing(&path)) {
                self.add_parents(&path)?;
                self.add(&listing.top, &path)?;
            } else {
                self.make_folder(&path)?;
            }
            for (name, entry) in &listing.contents {
                self.add(entry, &path.join(name))?;
            }
        }
        Ok(())
    }

    fn has_folder(&self, path: &Path) -> bool {
        path == Path::new("/") || self.new_folders.contains(path) || self.image.is_folder(path)
    }

    fn is_missing(&self, path: &Path) -> bool {
        !self.has_folder(path) && !self.image.is_link(path) && !self.image.is_file(path)
    }

    fn make_folder(&mut self, path: &Path) -> Result<(), Error> {
        if self.has_folder(path) {
            return Ok(());
        }
        if self.image.is_file(path) {
            return Err(self
                .copy
                .error(format!("{path:?} is a file in the image, not a folder")));
        }
        self.add_parents(path)?;
        self.write_folder(path, &Metadata::new(0o755, self.owner))
    }

    /// Adds the missing parents with the copy's owner, as Docker does. Parents that a layer leaves
    /// out belong to root.
    fn add_parents(&mut self, path: &Path) -> Result<(), Error> {
        if self.owner == (0, 0) {
            return Ok(());
        }
        let missing = Vec::from_iter(
            path.ancestors()
                .skip(1)
                .take_while(|parent| self.is_missing(parent)),
        );
        let metadata = Metadata::new(0o755, self.owner);
        missing
            .into_iter()
            .rev()
            .try_for_each(|parent| self.write_folder(parent, &metadata))
    }

    fn add(&mut self, entry: &Entry, path: &Path) -> Result<(), Error> {
        let copy = self.copy;
        let mut metadata = entry.metadata().clone();
        if copy.owner != Owner::Unchanged {
            (metadata.uid, metadata.gid) = self.owner;
        }
        let is_link =
            matches!(entry, Entry::Leaf(leaf) if matches!(leaf.content, Content::Symlink(_)));
        if let Some(mode) = copy.mode.as_ref().filter(|_| !is_link) {
            metadata.mode = mode.apply(metadata.mode, entry.is_folder());
        }
        let Entry::Leaf(leaf) = entry else {
            // Docker resets an existing folder's owner and mode. Other recipes must not, since their
            // files belong to the sandbox's user.
            let is_kept = copy.dialect != Dialect::Docker
                || self.image.is_link(path)
                || entry.metadata().is_implied();
            if is_kept && self.has_folder(path) {
                return Ok(());
            }
            return self.write_folder(path, &metadata);
        };
        // A link in one image may replace the same link in another, whatever it leads to.
        if self.has_folder(path) && !(is_link && self.image.is_link(path)) {
            return Err(copy.error(format!("a file cannot replace the image's folder {path:?}")));
        }
        let name = self.member_name(path)?;
        let written = self.tar.write_leaf(&name, leaf, &metadata);
        written
            .map(drop)
            .map_err(|cause| copy.write_error(path, &cause))
    }

    fn write_folder(&mut self, path: &Path, metadata: &Metadata) -> Result<(), Error> {
        let name = self.member_name(path)?;
        self.new_folders.insert(path.to_owned());
        self.tar
            .write_folder(&name, metadata)
            .map_err(|cause| self.copy.write_error(path, &cause))
    }

    /// A path of the image, as the name of a tar member.
    fn member_name(&self, path: &Path) -> Result<Vec<u8>, Error> {
        if path.iter().any(|part| part.as_bytes().starts_with(b".wh.")) {
            return Err(self.copy.error(format!(
                "{path:?} cannot be in an image, where a name that starts with .wh. marks a deletion"
            )));
        }
        Ok(PathBuf::from_iter(path.iter().skip(1))
            .into_os_string()
            .into_vec())
    }
}
