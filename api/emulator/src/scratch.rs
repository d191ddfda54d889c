//! The scratch disk: an empty ext4 in a sparse file that has no name.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::sys::{self, inherited_path};

const DISK_BYTES: u64 = 128 << 30;

pub fn create(mke2fs: &Path, folder: &Path) -> io::Result<File> {
    let disk = tempfile::tempfile_in(folder)?;
    disk.set_len(DISK_BYTES)?;
    let mut command = Command::new(mke2fs);
    // The disk lasts for one boot, so it needs no journal, checksums or spare superblocks.
    command
        .args([
            "-q", "-F", "-t", "ext4", "-b", "4096", "-i", "65536", "-m", "0",
        ])
        .args([
            "-O",
            "^has_journal,^resize_inode,^metadata_csum,uninit_bg,sparse_super2",
        ])
        .args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0"])
        .arg(inherited_path(&disk))
        .stdin(Stdio::null());
    sys::tie_to_parent(&mut command, &[disk.as_fd()]);
    let output = command.output()?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr)
            .trim()
            .replace('\n', " ");
        return Err(io::Error::other(format!(
            "mke2fs failed ({}): {stderr}",
            output.status
        )));
    }
    Ok(disk)
}
