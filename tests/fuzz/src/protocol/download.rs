//! A guest's changed files, downloaded to a folder that holds links to the outside.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use spacelet_protocol::control::Response;
use spacelet_vmm::DownloadLimits;
use spacelet_vmm::fuzzing::download_responses;

use crate::{assert_safe_text, scratch_folder};

const MAX_ENTRIES: u64 = 8;
const MAX_BYTES: u64 = 1000;
const LINKS: [&str; 2] = ["up", "link"];

pub fn check(mut responses: Vec<Response>) -> bool {
    let outer = scratch_folder();
    let folder = outer.path().join("in");
    let victim = outer.path().join("victim");
    fs::create_dir(&folder).unwrap();
    fs::write(&victim, "old").unwrap();
    symlink(outer.path(), folder.join(LINKS[0])).unwrap();
    symlink(&victim, folder.join(LINKS[1])).unwrap();
    responses.retain_mut(|response| keep_within(response, outer.path()));

    let limits = DownloadLimits::default()
        .entries(MAX_ENTRIES)
        .bytes(MAX_BYTES);
    let result = download_responses(responses, &folder, limits);

    assert_eq!(fs::read(victim).unwrap(), b"old");
    assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 2);
    let (entries, bytes) = measure(&folder);
    assert!(entries <= MAX_ENTRIES && bytes <= MAX_BYTES);
    match &result {
        Ok(transfer) => assert!(bytes <= transfer.bytes),
        Err(error) => assert_safe_text(&error.to_string(), 30_000),
    }
    result.is_ok()
}

/// Even a path that did escape must reach nothing but the harness's own folder.
fn keep_within(response: &mut Response, outer: &Path) -> bool {
    let Response::Changed { path, .. } = response else {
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

/// The number of files and folders that were written, and their bytes.
fn measure(folder: &Path) -> (u64, u64) {
    let mut entries = 0;
    let mut bytes = 0;
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name();
        let metadata = entry.metadata().unwrap();
        assert!(!name.eq_ignore_ascii_case(".git"));
        if metadata.is_dir() {
            let (inner_entries, inner_bytes) = measure(&entry.path());
            entries += 1 + inner_entries;
            bytes += inner_bytes;
        } else if metadata.is_file() {
            assert_eq!(metadata.mode() & 0o7111, 0);
            entries += 1;
            bytes += metadata.len();
        } else {
            assert!(LINKS.iter().any(|link| name == *link));
        }
    }
    (entries, bytes)
}
