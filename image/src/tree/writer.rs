//! Writing the index as a tar, so that `sqfstar` never sees an image's own headers.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use tar::EntryType;

use super::Tree;
use super::index::{Child, Content, Folder, Metadata, Node};
use super::reader::OPAQUE_XATTR;
use super::tar_writer::TarWriter;
use crate::error::{Context, Error};
use crate::paths::normalize;

const WHITEOUT: Content = Content::Special(EntryType::Char, (0, 0));

/// A folder's contents, or only what has changed in them.
pub(super) struct Part<'a> {
    pub(super) folder: &'a Folder,
    /// The folder's path in the tar, which is empty for the root.
    pub(super) path: Vec<u8>,
    /// If set, only what came after this layer is written, in the form that overlayfs lays over the rest.
    pub(super) since: Option<u32>,
}

impl Tree {
    /// Writes the folder `path` and its contents as a tar, with their paths from the root.
    pub fn write_tar(&self, path: &Path, out: File) -> Result<(), Error> {
        let parts = Vec::from_iter(self.part(path));
        write(&parts, BufWriter::new(out), &mut |_| {}).context("store", path)
    }

    /// All of the folder at `path`, which holds no link.
    pub(super) fn part(&self, path: &Path) -> Option<Part<'_>> {
        let names = normalize(path.as_os_str().as_bytes());
        let owned_names = Vec::from_iter(names.iter().map(|&name| name.into()));
        Some(Part {
            folder: self.root.folder(&owned_names)?,
            path: names.join(&b'/'),
            since: None,
        })
    }
}

/// Calls `on_file` with the size of each file that was written.
pub(super) fn write(
    parts: &[Part],
    output: impl Write,
    on_file: &mut dyn FnMut(u64),
) -> io::Result<()> {
    let mut tar = TarWriter::new(output);
    for part in parts {
        if !part.path.is_empty() {
            tar.write_folder(&part.path, &part.folder.metadata)?;
        }
        part.write_children(&mut tar, on_file)?;
    }
    tar.finish()
}

impl Part<'_> {
    /// The sum of the sizes that [`write`] will report.
    pub(super) fn total_size(&self) -> u64 {
        let size = |(name, child): (&[u8], &Child)| match &child.node {
            Node::Folder(folder) => self.inner(name, folder).total_size(),
            Node::Leaf(leaf) => {
                let size = leaf.content.size().unwrap_or(0);
                size.div_ceil(Arc::strong_count(leaf) as u64)
            }
        };
        self.children().map(size).sum()
    }

    fn children(&self) -> impl Iterator<Item = (&[u8], &Child)> {
        let all = self.folder.children.iter();
        all.map(|(name, child)| (&name[..], child))
            .filter(|(_, child)| {
                self.since
                    .is_none_or(|layer| child.has_changed_since(layer))
            })
    }

    fn path_of(&self, name: &[u8]) -> Vec<u8> {
        let separator: &[u8] = if self.path.is_empty() { b"" } else { b"/" };
        [&self.path, separator, name].concat()
    }

    /// A folder with nothing left from the base is written whole.
    fn inner<'a>(&self, name: &[u8], folder: &'a Folder) -> Part<'a> {
        Part {
            folder,
            path: self.path_of(name),
            since: self.since.filter(|&layer| folder.oldest_layer <= layer),
        }
    }

    fn write_children(
        &self,
        tar: &mut TarWriter<impl Write>,
        on_file: &mut dyn FnMut(u64),
    ) -> io::Result<()> {
        for (name, &removed_in) in &self.folder.removed {
            if self.since.is_some_and(|layer| removed_in > layer) && self.folder.get(name).is_none()
            {
                let metadata = Metadata::owned_by_root(0, 0);
                tar.write_content(&self.path_of(name), &WHITEOUT, &metadata)?;
            }
        }
        for (name, child) in self.children() {
            match &child.node {
                // Overlayfs would take the image's own device 0:0 for a whiteout.
                Node::Leaf(leaf)
                    if matches!(leaf.content, Content::Special(EntryType::Char, (0, 0))) => {}
                Node::Leaf(leaf) => {
                    on_file(tar.write_leaf(&self.path_of(name), leaf, &leaf.metadata)?)
                }
                Node::Folder(folder) => {
                    let inner = self.inner(name, folder);
                    let mut metadata = folder.metadata.clone();
                    if self.since.is_some() && inner.since.is_none() {
                        let opaque = (OPAQUE_XATTR.to_vec(), b"y".to_vec());
                        metadata.xattrs = metadata.xattrs.into_iter().chain([opaque]).collect();
                    }
                    tar.write_folder(&inner.path, &metadata)?;
                    inner.write_children(tar, on_file)?;
                }
            }
        }
        Ok(())
    }
}
