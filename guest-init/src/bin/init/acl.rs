//! Gives files the POSIX ACLs that the root disk, a squashfs, can hold only under other names.

use std::fs;
use std::io::{self, ErrorKind};

use rustix::fs::{XattrFlags, lgetxattr, lremovexattr, lsetxattr};
use rustix::io::Errno;
use spacelet_guest_init::ACL_LIST_FILE;

use crate::error::{Context, Result};

const ACL_ATTRIBUTES: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];
/// Linux's limit.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// This copies each of those files to the writable disk.
pub fn restore() -> Result<()> {
    let list = match fs::read(ACL_LIST_FILE) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(());
        }
        list => list.context(format_args!("read {ACL_LIST_FILE}"))?,
    };
    let mut value = vec![0; MAX_ATTRIBUTE_BYTES];
    let paths = list.split(|&byte| byte == 0);
    for path in paths.filter(|path| !path.is_empty()) {
        let name = path.escape_ascii();
        restore_file(path, &mut value).context(format_args!("give {name} its ACL"))?;
    }
    Ok(())
}

fn restore_file(path: &[u8], value: &mut [u8]) -> io::Result<()> {
    for attribute in ACL_ATTRIBUTES {
        let stored = format!("trusted.{attribute}");
        let length = match lgetxattr(path, &stored, &mut *value) {
            Err(Errno::NODATA) => continue,
            length => length?,
        };
        lsetxattr(path, attribute, &value[..length], XattrFlags::empty())?;
        // Or it would come back after a build's step had removed the ACL.
        lremovexattr(path, &stored)?;
    }
    Ok(())
}
