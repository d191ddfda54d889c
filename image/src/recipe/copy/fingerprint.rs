//! The cache key of a copy.

use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::context::{Context, Entry};
use super::owner::Owner;
use super::request::Copy;
use crate::error::{Context as _, Error};
use crate::recipe::dialect::Dialect;

impl Copy {
    /// A hash that changes with names, contents, modes, link targets and options, but not with
    /// mtimes or the context's location.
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
            Owner::Default => b":usual",
            Owner::Named(name) | Owner::Deferred(name) => name.as_bytes(),
        });
        if self.reads_context() {
            let mut context = Context::open(context, self)?;
            for source in context.sources()? {
                // No name has a leading slash, so this marks where a source starts.
                add(b"/");
                for (name, entry) in std::iter::once((Path::new(&source.name), &source.entry))
                    .chain(source.descendants())
                {
                    add(name.as_os_str().as_bytes());
                    // A source folder's own mode is never copied.
                    let is_top_folder = entry.metadata.is_dir() && entry.path == source.entry.path;
                    let mode = if is_top_folder {
                        0
                    } else {
                        entry.metadata.mode()
                    };
                    add(&mode.to_le_bytes());
                    add(&content_digest(&context, entry)?);
                }
            }
        }
        Ok(hash.finalize().into())
    }
}

fn content_digest(context: &Context, entry: &Entry) -> Result<[u8; 32], Error> {
    let mut hash = Sha256::new();
    let path = context.host_path(entry);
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
