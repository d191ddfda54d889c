//! A guest's changed files, landing in a folder that holds links to the outside.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use spacelet_protocol::Reply;
use spacelet_vmm::DownloadLimits;
use spacelet_vmm::fuzzing::download_replies;

use crate::{assert_inert, scratch_folder};

const MOST_ENTRIES: u64 = 8;
const MOST_BYTES: u64 = 1000;
const LINKS: [&str; 2] = ["up", "link"];

pub fn check(mut replies: Vec<Reply>) -> bool {
    let outer = scratch_folder();
    let (folder, victim) = (outer.path().join("in"), outer.path().join("victim"));
    fs::create_dir(&folder).unwrap();
    fs::write(&victim, "old").unwrap();
    symlink(outer.path(), folder.join(LINKS[0])).unwrap();
    symlink(&victim, folder.join(LINKS[1])).unwrap();
    replies.retain_mut(|reply| aim_within(reply, outer.path()));

    let limits = DownloadLimits::default()
        .entries(MOST_ENTRIES)
        .bytes(MOST_BYTES);
    let result = download_replies(replies, &folder, limits);

    assert_eq!(fs::read(victim).unwrap(), b"old");
    assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 2);
    let (entries, bytes) = measure(&folder);
    assert!(entries <= MOST_ENTRIES && bytes <= MOST_BYTES);
    match &result {
        Ok(transfer) => assert!(bytes <= transfer.bytes),
        Err(error) => assert_inert(&error.to_string(), 30_000),
    }
    result.is_ok()
}

/// Even a path that did escape must reach nothing but the harness's own folder.
fn aim_within(reply: &mut Reply, outer: &Path) -> bool {
    let Reply::Changed { path, .. } = reply else {
        return true;
    };
    let climbs = |name: &&[u8]| matches!(*name, b".." | b"up");
    let climbs = path.split(|&byte| byte == b'/').filter(climbs).count();
    if path.starts_with(b"/") {
        path.splice(..0, outer.as_os_str().as_bytes().iter().copied());
        return climbs == 0;
    }
    climbs <= 1
}

/// The number of files and folders that landed, and their bytes.
fn measure(folder: &Path) -> (u64, u64) {
    let (mut entries, mut bytes) = (0, 0);
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (name, metadata) = (entry.file_name(), entry.metadata().unwrap());
        assert!(!name.eq_ignore_ascii_case(".git"));
        if metadata.is_dir() {
            let inside = measure(&entry.path());
            (entries, bytes) = (entries + 1 + inside.0, bytes + inside.1);
        } else if metadata.is_file() {
            assert_eq!(metadata.mode() & 0o7111, 0);
            (entries, bytes) = (entries + 1, bytes + metadata.len());
        } else {
            assert!(LINKS.iter().any(|link| name == *link));
        }
    }
    (entries, bytes)
}
