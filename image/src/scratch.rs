//! The empty file system that becomes a sandbox's writable layer.

use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::{self, Path};
use std::process::Command;

use crate::error::{Context, Error};
use crate::tool::{describe_failure, require_program};

const SIZES: RangeInclusive<u64> = 16 << 20..=1 << 40;
/// The journal takes a 256th of the disk, within these bounds. The lower one is ext4's.
const MIN_JOURNAL_MIB: u64 = 4;
const MAX_JOURNAL_MIB: u64 = 128;

/// Every feature is named, so that the host's defaults play no part. The journal lets a new
/// guest use the disk after a crash. `uninit_bg` and `sparse_super2` leave most groups unwritten.
const FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,\
    sparse_super2,large_file,huge_file,dir_nlink,extra_isize,uninit_bg";

const EXTENDED_OPTIONS: &str =
    "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0";

/// Two ways to tell mke2fs that the file reads as zeros. It then marks the inode tables as zeroed
/// without writing them, which leaves the guest nothing to initialize in the background.
const ZEROED: &str = "nodiscard,assume_storage_prezeroed=1";
/// For e2fsprogs before 1.47. It works where the host can punch holes in the file.
const ZEROED_BY_DISCARD: &str = "discard";

/// Creates or replaces the sparse file `path`, holding an empty ext4 file system.
///
/// `size_bytes` is from 16 MiB to 1 TiB. There is an inode for every 8 KiB. If formatting fails,
/// no file is left.
pub fn format_scratch_disk(path: &Path, size_bytes: u64) -> Result<(), Error> {
    if !SIZES.contains(&size_bytes) {
        return Err(Error::DiskSize { size: size_bytes });
    }
    let mke2fs = require_program("mke2fs", "e2fsprogs", "a sandbox's disk")?;
    let journal_mib = ((size_bytes >> 20) / 256).clamp(MIN_JOURNAL_MIB, MAX_JOURNAL_MIB);
    let file = File::create(path).context("create", path)?;
    file.set_len(size_bytes)
        .context("resize", path)
        .and_then(|()| {
            run_mke2fs(&mke2fs, path, journal_mib, ZEROED)
                .or_else(|_| run_mke2fs(&mke2fs, path, journal_mib, ZEROED_BY_DISCARD))
        })
        .inspect_err(|_| drop(fs::remove_file(path)))
}

/// Whether the ext4 file system in `disk` has a journal.
pub fn has_journal(disk: &File) -> io::Result<bool> {
    /// The offset of `s_feature_compat` in the superblock, which starts at 1 KiB.
    const COMPATIBLE_FEATURES: u64 = 1024 + 0x5c;
    const HAS_JOURNAL: u32 = 0x4;
    let mut features = [0; 4];
    disk.read_exact_at(&mut features, COMPATIBLE_FEATURES)?;
    Ok(u32::from_le_bytes(features) & HAS_JOURNAL != 0)
}

fn run_mke2fs(mke2fs: &Path, disk: &Path, journal_mib: u64, zeroed: &str) -> Result<(), Error> {
    let output = Command::new(mke2fs)
        .env_clear()
        .env("MKE2FS_CONFIG", "/dev/null")
        .args(["-q", "-F", "-T", "default", "-m", "0"])
        .args(["-b", "4096", "-I", "256", "-i", "8192"])
        .args(["-J", &format!("size={journal_mib}")])
        .args([
            "-O",
            FEATURES,
            "-E",
            &format!("{EXTENDED_OPTIONS},{zeroed}"),
        ])
        .arg(path::absolute(disk).context("locate", disk)?)
        .output()
        .context("run", mke2fs)?;
    if output.status.success() {
        return Ok(());
    }
    Err(Error::Format {
        path: disk.to_owned(),
        reason: describe_failure("mke2fs", output.status, &output.stderr),
    })
}
