//! Passes a value in a file, when it may be too long for a message.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for about eight million extents.
const MAX_FILE_BYTES: u64 = 32 << 20;

/// Writes `value` to an empty file.
pub(crate) fn write_value(value: &impl Serialize, mut file: &File) -> io::Result<()> {
    file.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)
}

/// Reads the value that another process wrote to `file`, of at most 32 MiB.
pub fn read_value<T: DeserializeOwned>(file: &File) -> io::Result<T> {
    let length = file.metadata()?.len();
    if length > MAX_FILE_BYTES {
        return Err(io::Error::other("a map of changes is too long"));
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
