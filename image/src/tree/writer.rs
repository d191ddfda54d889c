//! Writing the index as a tar for `sqfstar`, which never sees an image's own headers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Read, Write};
use std::sync::Arc;

use tar::{EntryType, Header};

use super::index::{Content, Folder, Leaf, Metadata, Node};
use super::reader::{BLOCK, XATTR_PREFIX};

const ZEROS: [u8; BLOCK as usize] = [0; _];
/// The size of a header's name field, with its NUL.
const NAME_FIELD_BYTES: usize = 100;

pub(super) struct Writer<'a, W> {
    output: W,
    /// The path at which each file with several names was written.
    first_paths: HashMap<*const Leaf, Vec<u8>>,
    /// Called with the size of each file that was written.
    on_file: &'a mut dyn FnMut(u64),
}

impl<'a, W: Write> Writer<'a, W> {
    pub(super) fn write(
        root: &Folder,
        output: W,
        on_file: &'a mut dyn FnMut(u64),
    ) -> io::Result<()> {
        let mut writer = Self {
            output,
            first_paths: HashMap::new(),
            on_file,
        };
        writer.write_children(root, b"")?;
        writer.output.write_all(&[ZEROS; 2].concat())?;
        writer.output.flush()
    }

    fn write_children(&mut self, folder: &Folder, prefix: &[u8]) -> io::Result<()> {
        for (name, child) in &folder.children {
            let path = [prefix, name].concat();
            match &child.node {
                Node::Leaf(leaf) => self.write_leaf(&path, leaf)?,
                Node::Folder(folder) => {
                    self.write_header(
                        new_header(EntryType::Directory, 0),
                        &path,
                        b"",
                        &folder.metadata,
                    )?;
                    self.write_children(folder, &[&path[..], b"/"].concat())?;
                }
            }
        }
        Ok(())
    }

    fn write_leaf(&mut self, path: &[u8], leaf: &Arc<Leaf>) -> io::Result<()> {
        // Overlayfs would take the character device 0:0 for a whiteout.
        if matches!(leaf.content, Content::Special(EntryType::Char, (0, 0))) {
            return Ok(());
        }
        if Arc::strong_count(leaf) > 1 {
            match self.first_paths.entry(Arc::as_ptr(leaf)) {
                Entry::Vacant(first) => drop(first.insert(path.into())),
                Entry::Occupied(first) => {
                    let target = first.get().clone();
                    let unused = Metadata::owned_by_root(0o644, 0);
                    return self.write_header(
                        new_header(EntryType::Link, 0),
                        path,
                        &target,
                        &unused,
                    );
                }
            }
        }
        let metadata = &leaf.metadata;
        match &leaf.content {
            Content::Stored(extent) => self.write_file(path, metadata, extent.clone(), extent.size),
            Content::Memory(bytes) => {
                self.write_file(path, metadata, &bytes[..], bytes.len() as u64)
            }
            Content::Symlink(target) => {
                self.write_header(new_header(EntryType::Symlink, 0), path, target, metadata)
            }
            &Content::Special(kind, (major, minor)) => {
                self.write_header(device_header(kind, major, minor)?, path, b"", metadata)
            }
        }
    }

    fn write_file(
        &mut self,
        path: &[u8],
        metadata: &Metadata,
        bytes: impl Read,
        size: u64,
    ) -> io::Result<()> {
        self.write_header(new_header(EntryType::Regular, size), path, b"", metadata)?;
        self.write_body(bytes)?;
        (self.on_file)(size);
        Ok(())
    }

    /// Long names are written in GNU's way: `sqfstar` 4.5 strips `/` and `..` from a PAX link.
    fn write_header(
        &mut self,
        mut header: Header,
        path: &[u8],
        target: &[u8],
        metadata: &Metadata,
    ) -> io::Result<()> {
        let fields = header.as_old_mut();
        for (kind, text, field) in [
            (EntryType::GNULongName, path, &mut fields.name),
            (EntryType::GNULongLink, target, &mut fields.linkname),
        ] {
            let short = text.len().min(NAME_FIELD_BYTES - 1);
            field[..short].copy_from_slice(&text[..short]);
            if short < text.len() {
                self.write_extension(kind, &[text, b"\0"].concat())?;
            }
        }
        let records: Vec<u8> = metadata
            .xattrs
            .iter()
            .flat_map(|(name, value)| pax_record(&[XATTR_PREFIX, name].concat(), value))
            .collect();
        if !records.is_empty() {
            self.write_extension(EntryType::XHeader, &records)?;
        }
        header.set_mode(metadata.mode.into());
        header.set_uid(metadata.uid.into());
        header.set_gid(metadata.gid.into());
        header.set_mtime(metadata.mtime.into());
        header.set_cksum();
        self.output.write_all(header.as_bytes())
    }

    fn write_extension(&mut self, kind: EntryType, bytes: &[u8]) -> io::Result<()> {
        let mut header = new_header(kind, bytes.len() as u64);
        header.set_cksum();
        self.output.write_all(header.as_bytes())?;
        self.write_body(bytes)
    }

    fn write_body(&mut self, mut bytes: impl Read) -> io::Result<()> {
        let size = io::copy(&mut bytes, &mut self.output)?;
        let padding = size.next_multiple_of(BLOCK) - size;
        self.output.write_all(&ZEROS[..padding as usize])
    }
}

/// The sum of the sizes that [`Writer`] will report.
pub(super) fn total_size(folder: &Folder) -> u64 {
    let size = |node: &Node| match node {
        Node::Folder(folder) => total_size(folder),
        Node::Leaf(leaf) => match &leaf.content {
            Content::Stored(extent) => extent.size.div_ceil(Arc::strong_count(leaf) as u64),
            Content::Memory(bytes) => bytes.len() as u64,
            _ => 0,
        },
    };
    folder
        .children
        .values()
        .map(|child| size(&child.node))
        .sum()
}

fn new_header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header
}

fn device_header(kind: EntryType, major: u32, minor: u32) -> io::Result<Header> {
    let mut header = new_header(kind, 0);
    header.set_device_major(major)?;
    header.set_device_minor(minor)?;
    Ok(header)
}

/// A PAX record, whose length counts its own digits.
fn pax_record(key: &[u8], value: &[u8]) -> Vec<u8> {
    let rest = [b" ", key, b"=", value, b"\n"].concat();
    let with_digits_of = |length: usize| rest.len() + length.to_string().len();
    let length = with_digits_of(with_digits_of(rest.len()));
    [length.to_string().as_bytes(), &rest].concat()
}
