//! Scratch disks, as e2fsprogs sees them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use spacelet_image::{Error, format_scratch_disk, has_journal};
use tempfile::TempDir;

fn inspect(program: &str, options: &[&str], disk: &Path) -> String {
    let output = Command::new(program)
        .env("PATH", "/usr/sbin:/sbin:/usr/bin")
        .env("LC_ALL", "C")
        .args(options)
        .arg(disk)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_disk_is_valid_sparse_and_leaves_the_guest_no_work() {
    let dir = TempDir::new().unwrap();
    let disk = dir.path().join("a disk");
    for size in [16 << 20, (100 << 20) + 512, 16 << 30] {
        fs::write(&disk, vec![0xff; 2 << 20]).unwrap();
        format_scratch_disk(&disk, size).unwrap();

        let file = fs::metadata(&disk).unwrap();
        assert_eq!(file.len(), size);
        assert!(file.blocks() * 512 < 1 << 20, "{} blocks", file.blocks());
        inspect("e2fsck", &["-fn"], &disk);
        let dump = inspect("dumpe2fs", &[], &disk);
        assert!(dump.contains("has_journal"));
        assert!(has_journal(&File::open(&disk).unwrap()).unwrap());
        assert!(dump.contains("Reserved block count:     0\n"));
        let groups = dump.matches(": (Blocks ").count();
        assert_eq!(groups as u64, size.div_ceil(128 << 20));
        assert_eq!(dump.matches("ITABLE_ZEROED").count(), groups);
    }
}

#[test]
fn a_disk_without_a_journal_is_told_apart() {
    let dir = TempDir::new().unwrap();
    let disk = dir.path().join("disk");
    format_scratch_disk(&disk, 16 << 20).unwrap();
    inspect("tune2fs", &["-O", "^has_journal"], &disk);
    assert!(!has_journal(&File::open(&disk).unwrap()).unwrap());
}

#[test]
fn a_size_out_of_range_is_refused() {
    let dir = TempDir::new().unwrap();
    let disk = dir.path().join("disk");
    for size in [0, (16 << 20) - 1, (1 << 40) + 1, u64::MAX] {
        let result = format_scratch_disk(&disk, size);
        assert!(matches!(result, Err(Error::DiskSize { .. })), "{result:?}");
        assert!(!disk.exists());
    }
}
