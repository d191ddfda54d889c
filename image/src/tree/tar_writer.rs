//! Writes a tar in the form that `sqfstar` and our own reader take.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Read, Write};
use std::sync::Arc;

use tar::{EntryType, Header};

use super::index::{Content, Leaf, Metadata};
use super::reader::{BLOCK, XATTR_PREFIX};

const ZEROS: [u8; BLOCK as usize] = [0; _];
/// The size of a header's name field, with its NUL.
const NAME_FIELD_BYTES: usize = 100;

pub(crate) struct TarWriter<W> {
    output: W,
    /// The path at which each leaf that may have several names was written. The leaf is held, so
    /// that no other gets its address.
    first_paths: HashMap<*const Leaf, (Arc<Leaf>, Vec<u8>)>,
}

impl<W: Write> TarWriter<W> {
    pub(crate) fn new(output: W) -> Self {
        Self {
            output,
            first_paths: HashMap::new(),
        }
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.output.write_all(&[ZEROS; 2].concat())?;
        self.output.flush()
    }

    pub(crate) fn write_folder(&mut self, path: &[u8], metadata: &Metadata) -> io::Result<()> {
        self.write_header(new_header(EntryType::Directory, 0), path, b"", metadata)
    }

    /// A leaf that has been written already becomes a hard link. Returns the size of the data written.
    pub(crate) fn write_leaf(
        &mut self,
        path: &[u8],
        leaf: &Arc<Leaf>,
        metadata: &Metadata,
    ) -> io::Result<u64> {
        if Arc::strong_count(leaf) > 1 {
            match self.first_paths.entry(Arc::as_ptr(leaf)) {
                Entry::Vacant(first) => drop(first.insert((leaf.clone(), path.into()))),
                Entry::Occupied(first) => {
                    let target = first.get().1.clone();
                    let unused = Metadata::owned_by_root(0o644, 0);
                    self.write_header(new_header(EntryType::Link, 0), path, &target, &unused)?;
                    return Ok(0);
                }
            }
        }
        self.write_content(path, &leaf.content, metadata)
    }

    /// Returns the size of the data written.
    pub(crate) fn write_content(
        &mut self,
        path: &[u8],
        content: &Content,
        metadata: &Metadata,
    ) -> io::Result<u64> {
        let size = content.size().unwrap_or(0);
        let (header, target) = match content {
            Content::Symlink(target) => (new_header(EntryType::Symlink, 0), &target[..]),
            &Content::Special(kind, (major, minor)) => {
                (device_header(kind, major, minor)?, &[][..])
            }
            _ => (new_header(EntryType::Regular, size), &[][..]),
        };
        self.write_header(header, path, target, metadata)?;
        if self.write_body(content.open()?)? != size {
            return Err(io::Error::other("it changed while it was copied"));
        }
        Ok(size)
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
        self.write_body(bytes).map(drop)
    }

    fn write_body(&mut self, mut bytes: impl Read) -> io::Result<u64> {
        let size = io::copy(&mut bytes, &mut self.output)?;
        let padding = size.next_multiple_of(BLOCK) - size;
        self.output.write_all(&ZEROS[..padding as usize])?;
        Ok(size)
    }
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
