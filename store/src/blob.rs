//! Immutable files with a name and a checksum.

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::checksum;

/// An open file that never changes, with the name that it has in every store. Equal names mean
/// equal contents.
#[derive(Debug)]
pub struct Blob {
    name: String,
    file: File,
    is_durable: bool,
    /// Computed on first use, since a blob that is never stored needs none.
    checksum: OnceLock<u32>,
}

/// What a manifest holds of a [`Blob`]. This is a stored format: its fields must not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlobInfo {
    /// The blob's name.
    pub name: String,
    /// Its length in bytes, holes included.
    pub length: u64,
    /// Its [checksum](checksum::compute).
    pub checksum: u32,
}

impl Blob {
    /// A file that is synced, and that nobody can write to. A store links to it if it can.
    pub fn durable(name: String, file: File, checksum: Option<u32>) -> Self {
        Self {
            name,
            file,
            is_durable: true,
            checksum: checksum.map(OnceLock::from).unwrap_or_default(),
        }
    }

    /// Any other file, such as an unnamed one that was just written. A store copies it.
    pub fn temporary(name: String, file: File) -> Self {
        Self {
            is_durable: false,
            ..Self::durable(name, file, None)
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its contents.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether it was made by [`durable`](Self::durable), or opened from a store.
    pub fn is_durable(&self) -> bool {
        self.is_durable
    }

    /// Describes it for a manifest. The first call reads the file, unless its checksum was given.
    pub fn info(&self) -> io::Result<BlobInfo> {
        Ok(BlobInfo {
            name: self.name.clone(),
            length: self.file.metadata()?.len(),
            checksum: self.checksum()?,
        })
    }

    /// Whether the file still has its checksum.
    pub fn is_intact(&self) -> io::Result<bool> {
        checksum::verify(&self.file, self.checksum()?)
    }

    fn checksum(&self) -> io::Result<u32> {
        if let Some(&known) = self.checksum.get() {
            return Ok(known);
        }
        let computed = checksum::compute(&self.file)?;
        Ok(*self.checksum.get_or_init(|| computed))
    }
}

impl BlobInfo {
    /// Whether `file` has this length and this checksum.
    pub(crate) fn verify(&self, file: &File) -> io::Result<bool> {
        Ok(file.metadata()?.len() == self.length && checksum::verify(file, self.checksum)?)
    }
}
