//! Files going into a sandbox, and coming back.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use spacelet_vmm::{DownloadLimits, Error};

use crate::support::*;

/// Every path under `folder`, sorted.
pub fn tree(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        found.push(PathBuf::from(entry.file_name()));
        if entry.file_type().unwrap().is_dir() {
            found.extend(
                tree(&entry.path())
                    .iter()
                    .map(|inner| Path::new(&entry.file_name()).join(inner)),
            );
        }
    }
    found.sort();
    found
}

#[test]
fn uploads_keep_their_hash() {
    let sandbox = sandbox();
    for size in [0, 1, (16 << 20) + 1] {
        let contents = Vec::from_iter((0..size).map(|index: u32| (index % 251) as u8));
        sandbox.write_file("a/b/data", &contents[..]).unwrap();
        assert_eq!(
            stdout(&sandbox, bash("sha256sum <a/b/data")),
            format!("{:x}  -\n", Sha256::digest(&contents))
        );
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_names_the_cause() {
    struct FailingReader;
    impl Read for FailingReader {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("cable cut"))
        }
    }
    let sandbox = sandbox();
    sandbox.write_file("d/f", &b"old"[..]).unwrap();
    let error = sandbox
        .write_file("d/f", io::repeat(1).take(200_000).chain(FailingReader))
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot read the contents for \"d/f\": cable cut"
    );
    let error = sandbox.write_file("/etc/f", &b"x"[..]).unwrap_err();
    assert!(
        matches!(
            error,
            Error::Guest {
                kind: ErrorKind::PermissionDenied,
                ..
            }
        ),
        "{error}"
    );
    assert_eq!(stdout(&sandbox, bash("ls -A d; cat d/f")), "f\nold");
}

#[test]
fn a_folder_goes_in_without_what_its_links_lead_out_to() {
    let host = tempfile::tempdir().unwrap();
    let folder = host.path().canonicalize().unwrap().join("in");
    fs::create_dir_all(folder.join("empty")).unwrap();
    fs::write(host.path().join("secret"), "secret").unwrap();
    fs::write(folder.join("tool"), "tool").unwrap();
    fs::set_permissions(folder.join("tool"), Permissions::from_mode(0o4755)).unwrap();
    symlink("tool", folder.join("alias")).unwrap();
    symlink("../secret", folder.join("leak")).unwrap();

    let sandbox = sandbox();
    let transfer = sandbox.upload(&folder, "in").unwrap();
    assert_eq!(
        (transfer.files, transfer.bytes, transfer.skipped),
        (2, 8, vec![folder.join("leak")])
    );
    let expected = "in/alias regular file user 755\nin/empty directory user 755\nin/tool regular file user 755\n";
    assert_eq!(
        stdout(&sandbox, bash("stat -c '%n %F %U %a' in/*")),
        expected
    );
}

#[test]
fn only_what_changed_comes_back_and_only_as_plain_files() {
    let sandbox = sandbox();
    for name in ["same", "edited", "old/same"] {
        sandbox.write_file(name, &b"before"[..]).unwrap();
    }
    sandbox.mark_files().unwrap();
    let code = r"printf behind >edited; mkdir -p new/empty .git .cache/pip new/__pycache__; truncate -s 2G .git/pack; echo run >new/tool
        chmod 6777 new/tool; ln -s /etc/passwd link; ln -s / root; mkfifo pipe; echo odd >$'\xff\n'";
    stdout(&sandbox, bash(code));

    let host = tempfile::tempdir().unwrap();
    let mut transfer = sandbox
        .download_changes(host.path(), DownloadLimits::default())
        .unwrap();
    let mut expected = Vec::from(["edited", "new", "new/empty", "new/tool"].map(PathBuf::from));
    expected.push(OsStr::from_bytes(b"\xff\n").into());
    assert_eq!(tree(host.path()), expected);
    assert_eq!(fs::read(host.path().join("edited")).unwrap(), b"behind");
    assert_eq!(
        host.path()
            .join("new/tool")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o7111,
        0
    );
    transfer.skipped.sort();
    assert_eq!(
        transfer.skipped,
        [".git", "link", "pipe", "root"].map(PathBuf::from)
    );
}

#[test]
fn what_comes_back_stays_within_its_limits() {
    let cases = [
        (
            "truncate -s 1T sparse",
            DownloadLimits::default(),
            "1073741824 bytes",
            0,
        ),
        (
            "echo 12345 >a; echo 12345 >b",
            DownloadLimits::default().bytes(11),
            "11 bytes",
            1,
        ),
        (
            "mkdir -p a/b/c/d/e",
            DownloadLimits::default().entries(3),
            "3 files and folders",
            3,
        ),
    ];
    for (code, limits, limit, downloaded) in cases {
        let sandbox = sandbox();
        let host = tempfile::tempdir().unwrap();
        sandbox.mark_files().unwrap();
        stdout(&sandbox, bash(code));
        let error = sandbox.download_changes(host.path(), limits).unwrap_err();
        assert!(error.to_string().contains(limit), "{error}");
        assert_eq!(tree(host.path()).len(), downloaded);
    }
}
