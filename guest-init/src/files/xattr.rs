//! Reads a file's extended attributes.

use std::io;
use std::path::Path;

use rustix::fs::{lgetxattr, llistxattr, llistxattr_query};
use spacelet_protocol::Bytes;

/// Linux's limit on a value, and on the list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// The name and value of each attribute whose name `is_wanted`. A link is not followed.
pub fn read(path: &Path, is_wanted: impl Fn(&[u8]) -> bool) -> io::Result<Vec<(Bytes, Bytes)>> {
    if llistxattr_query(path)? == 0 {
        return Ok(Vec::new());
    }
    let mut names = vec![0; MAX_XATTR_BYTES];
    let mut value = vec![0; MAX_XATTR_BYTES];
    let length = llistxattr(path, &mut names[..])?;
    names[..length]
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty() && is_wanted(name))
        .map(|name| {
            let length = lgetxattr(path, name, &mut value[..])?;
            Ok((Bytes::from(name), Bytes::from(&value[..length])))
        })
        .collect()
}
