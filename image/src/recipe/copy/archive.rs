//! Unpacks the archives that an `ADD` names.

use std::io::{self, Read};
use std::path::Path;

use super::request::Copy;
use super::source::Source;
use crate::compression::decompress;
use crate::error::{Context, Error};
use crate::tree::reader::{BLOCK, is_header};
use crate::tree::{Entry, Limits, Tree};

impl Copy {
    /// Replaces a tar archive with a folder of its contents. As in Docker, an archive is known by
    /// its first bytes and not by its name.
    pub(super) fn unpack(&self, source: &mut Source, scratch: &Path) -> Result<(), Error> {
        let Entry::Leaf(leaf) = source.listing.top.clone() else {
            return Ok(());
        };
        if !self.unpacks.unwrap_or(self.is_add && !source.is_download) {
            return Ok(());
        }
        let error = |cause: &dyn std::fmt::Display| {
            self.error(format!("{:?} cannot be unpacked: {cause}", source.name))
        };
        let file = leaf.content.open().map_err(|cause| error(&cause))?;
        let mut input = decompress(file).map_err(|problem| error(&problem))?;
        let mut header = [0; BLOCK as usize];
        if input.read_exact(&mut header).is_err() || !is_header(&header) {
            return Ok(());
        }
        let limits = Limits::default();
        let mut tar = tempfile::tempfile_in(scratch).context("create a file in", scratch)?;
        let mut whole = header.chain(input).take(limits.bytes + 1);
        if io::copy(&mut whole, &mut tar).map_err(|cause| error(&cause))? > limits.bytes {
            return Err(error(&format_args!(
                "it is past the limit of {} bytes",
                limits.bytes
            )));
        }
        let mut tree = Tree::new(limits);
        tree.apply_plain(tar, &source.name.to_string_lossy())
            .map_err(|error| self.locate(error))?;
        if let Some(listing) = tree.list(Path::new("/")) {
            source.listing = listing;
        }
        Ok(())
    }
}
