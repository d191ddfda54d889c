//! Folders of the host in a sandbox.

mod copies;
mod hostile;
mod sharing;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use spacelet_vmm::{Command, Error, Mount, MountQuota, Sandbox};
use tempfile::TempDir;

use crate::support::*;

fn writable(folder: &TempDir) -> Mount {
    Mount::new(folder, "/work").unwrap().writable(true)
}

fn sandbox_with(mount: Mount) -> Sandbox {
    template().sandbox().mount(mount).start().unwrap()
}

/// The output of a command that must succeed.
#[track_caller]
fn sh(sandbox: &Sandbox, command: &str) -> String {
    stdout(sandbox, bash(&format!("set -e; {command}")))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn a_mount_behaves_as_the_guests_own_disk_does() {
    let folder = TempDir::new().unwrap();
    let sandbox = sandbox_with(writable(&folder));
    let code = include_str!("../../programs/file_system.py");
    let on_mount = stdout(&sandbox, python(code).args(["/work"]));
    let on_disk = stdout(&sandbox, python(code).args(["/home/user"]));
    assert_eq!(on_mount, on_disk);
    assert!(on_mount.ends_with("done\n"), "{on_mount}");

    let commit = "cd /work; git init -q repository; cd repository; printf '#!/bin/sh\\necho ran' >run; \
        chmod +x run; git add .; git -c user.name=A -c user.email=a@example.com commit -qm first; \
        git status --short; git fsck; ./run";
    assert_eq!(sh(&sandbox, commit), "ran\n");
    let script = fs::metadata(folder.path().join("repository/run")).unwrap();
    assert_eq!(script.mode() & 0o7777, 0o755);
    assert_eq!(script.uid(), fs::metadata(&folder).unwrap().uid());
}

#[test]
fn the_hosts_changes_show_at_once_though_the_guest_had_cached_the_old_state() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir_all(path("a/b")).unwrap();
    fs::write(path("a/b/file"), "one").unwrap();
    let sandbox = sandbox_with(Mount::new(&folder, "/work").unwrap());
    let look = || {
        let command = "cd /work; cat a/b/file a/b/new 2>/dev/null || true; \
            find . -mindepth 1 -printf '%P %m\\n' | sort | tr '\\n' ,";
        sh(&sandbox, command)
    };
    let set_mode = |name, mode| fs::set_permissions(path(name), PermissionsExt::from_mode(mode));
    for (name, mode) in [("a", 0o755), ("a/b", 0o755), ("a/b/file", 0o644)] {
        set_mode(name, mode).unwrap();
    }
    assert_eq!(look(), "onea 755,a/b 755,a/b/file 644,");

    // The same size and the same time, so only a notice can tell the guest.
    let modified = fs::metadata(path("a/b/file")).unwrap().modified().unwrap();
    fs::write(path("a/b/file"), "two").unwrap();
    let file = fs::File::open(path("a/b/file")).unwrap();
    file.set_modified(modified).unwrap();
    fs::write(path("a/b/new"), "+new").unwrap();
    set_mode("a/b/new", 0o600).unwrap();
    set_mode("a", 0o700).unwrap();
    assert_eq!(look(), "two+newa 700,a/b 755,a/b/file 644,a/b/new 600,");

    fs::rename(path("a/b/new"), path("a/b/file")).unwrap();
    assert_eq!(look(), "+newa 700,a/b 755,a/b/file 600,");

    fs::remove_dir_all(path("a/b")).unwrap();
    fs::create_dir(path("a/b")).unwrap();
    set_mode("a/b", 0o750).unwrap();
    assert_eq!(look(), "a 700,a/b 750,");

    for index in 0..30 {
        fs::write(path("a/b/file"), index.to_string()).unwrap();
        let seen = sandbox.files().read("/work/a/b/file").unwrap();
        assert_eq!(text(&seen), index.to_string());
    }

    // A program that is running sees a change too, with no call from the host.
    let waiting = Command::shell("ls /work/go; until [ -e /work/go ]; do sleep 0.1; done");
    let (process, mut events) = sandbox.spawn(&waiting).unwrap();
    events.next().unwrap().unwrap();
    fs::write(path("go"), "").unwrap();
    process.wait().unwrap();
}

#[test]
fn a_mount_is_read_only_by_default_and_may_cover_the_working_folder() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("greeting.py"), "TEXT = 'hello'").unwrap();
    let inner = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("out")).unwrap();
    let sandbox = template()
        .sandbox()
        .mount(Mount::new(&inner, "/home/user/out").unwrap().writable(true))
        .mount(Mount::new(&folder, "/home/user").unwrap())
        .start()
        .unwrap();
    let code = "import greeting
open('out/copy', 'w').write(greeting.TEXT)
try:
    open('new', 'w')
except OSError as error:
    print(error.strerror)";
    assert_eq!(stdout(&sandbox, python(code)), "Read-only file system\n");
    assert_eq!(read(inner.path().join("copy")), "hello");

    let on_a_file = Mount::new(&folder, "/etc/passwd").unwrap();
    let error = template().sandbox().mount(on_a_file).start().unwrap_err();
    assert!(matches!(error, Error::Guest { .. }), "{error}");
    assert!(error.to_string().contains("/etc/passwd"), "{error}");
}

#[test]
fn a_quota_stops_writes_and_is_told_of_deleted_files() {
    #[derive(Default)]
    struct Limit {
        granted: AtomicU64,
        unlinked: AtomicU64,
    }
    impl MountQuota for Limit {
        fn reserve(&self, bytes: u64, unlinked: u64) -> bool {
            self.unlinked.store(unlinked, Ordering::SeqCst);
            let add = |granted: u64| granted.checked_add(bytes).filter(|&sum| sum <= 6 << 20);
            let granted = &self.granted;
            granted
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, add)
                .is_ok()
        }
    }
    let folder = TempDir::new().unwrap();
    let limit = Arc::new(Limit::default());
    let sandbox = sandbox_with(writable(&folder).quota(limit.clone()));
    let code = "import os
file = os.open('/work/file', os.O_CREAT | os.O_WRONLY)
os.unlink('/work/file')
for attempt in lambda: os.posix_fallocate(file, 0, 1 << 30), lambda: [os.write(file, bytes(1 << 19)) for _ in range(20)]:
    try:
        attempt()
    except OSError as error:
        print(error.strerror, os.fstat(file).st_size >> 19)";
    let expected = "Disk quota exceeded 0\nDisk quota exceeded 11\n";
    assert_eq!(stdout(&sandbox, python(code)), expected);
    assert!(limit.unlinked.load(Ordering::SeqCst) >= 11 << 19);
}
