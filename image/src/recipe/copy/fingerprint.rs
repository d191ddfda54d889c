//! The cache key of a copy.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::files::Files;
use super::request::Copy;
use crate::error::Error;
use crate::tree::{Content, Entry};

impl Copy {
    /// A hash that changes with the options, and with the names, contents, modes and link targets of
    /// `files`, but not with mtimes or the context's location. For a copy from an image, pass no files
    /// and add that image's id.
    pub fn fingerprint(&self, files: Option<&Files>) -> Result<[u8; 32], Error> {
        let mut hash = Sha256::new();
        let mut add = |bytes: &[u8]| {
            hash.update((bytes.len() as u64).to_le_bytes());
            hash.update(bytes);
        };
        let options = (
            (
                &self.target,
                self.into_folder,
                &self.owner,
                &self.mode,
                self.dialect,
            ),
            (
                &self.excludes,
                self.keeps_parents,
                self.is_add,
                self.unpacks,
            ),
            (&self.sources, &self.texts),
        );
        add(format!("{options:?}").as_bytes());
        for source in files.iter().flat_map(|files| &files.0) {
            // No name has a leading slash, so this marks where a source starts.
            add(b"/");
            let contents = source
                .listing
                .contents
                .iter()
                .map(|(path, entry)| (path, entry));
            for (name, entry) in [(&source.name, &source.listing.top)]
                .into_iter()
                .chain(contents)
            {
                add(name.as_os_str().as_bytes());
                add(&entry.metadata().mode.to_le_bytes());
                add(&self.digest(name, entry)?);
            }
        }
        Ok(hash.finalize().into())
    }

    fn digest(&self, name: &Path, entry: &Entry) -> Result<[u8; 32], Error> {
        let mut hash = Sha256::new();
        if let Entry::Leaf(leaf) = entry {
            if let Content::Symlink(target) = &leaf.content {
                hash.update([b"l", &target[..]].concat());
            } else {
                hash.update(b"f");
                let content = leaf.content.open();
                content
                    .and_then(|mut content| io::copy(&mut content, &mut hash))
                    .map_err(|cause| self.error(format!("{name:?} cannot be read: {cause}")))?;
            }
        }
        Ok(hash.finalize().into())
    }
}
