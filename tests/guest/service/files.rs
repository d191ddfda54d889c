//! Calls on a sandbox's files, and watches on its folders.

use std::io::{self, ErrorKind, Write};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};
use spacelet_vmm::FileEvent::{AttributesChanged, Created, MovedAway, Removed, Written};
use spacelet_vmm::{Error, FileKind, Files};

use super::{assert_invalid, assert_refused, shell, test_bytes};
use crate::processes::wait_until;
use crate::support::sandbox;

fn names(files: &Files, folder: &str) -> Vec<String> {
    let entries = files.list(folder).unwrap().into_iter();
    Vec::from_iter(entries.map(|entry| entry.path.file_name().unwrap().to_str().unwrap().into()))
}

#[test]
fn files_are_written_read_listed_moved_and_removed() {
    let sandbox = sandbox();
    let files = sandbox.files();
    let root = sandbox.files().user("root");
    let bytes = test_bytes(2_000_001);
    let mut writer = files.create("a/b/big").unwrap();
    for chunk in bytes.chunks(300_000) {
        writer.write_all(chunk).unwrap();
    }
    assert_eq!(names(&files, "a/b"), [""; 0]);
    let info = writer.finish().unwrap();
    assert_eq!(info, files.stat("./a//b/big").unwrap());
    assert_eq!(
        (info.path.to_str(), &info.kind),
        (Some("/home/user/a/b/big"), &FileKind::File)
    );
    assert_eq!(
        (info.size, info.mode, &*info.owner, &*info.group),
        (2_000_001, 0o644, "user", "user")
    );
    assert!(
        shell(&sandbox, "sha256sum a/b/big").starts_with(&format!("{:x}", Sha256::digest(&bytes)))
    );
    let mut copy = Vec::new();
    io::copy(&mut files.open("a/b/big").unwrap(), &mut copy).unwrap();
    assert!(copy == bytes);
    files.write("a/é \n", "").unwrap();
    assert_eq!(files.read("a/é \n").unwrap(), b"");
    assert_eq!(files.read("/proc/sys/kernel/ostype").unwrap(), b"Linux\n");

    shell(
        &sandbox,
        "cd a; mkfifo pipe; ln -s tool link; touch -d @-1.5 tool; chmod 750 tool; truncate -s 1G huge",
    );
    assert_eq!(
        names(&files, "a"),
        ["b", "huge", "link", "pipe", "tool", "é \n"]
    );
    assert_eq!(
        files.stat("a/link").unwrap().kind,
        FileKind::Link("tool".into())
    );
    assert_eq!(
        files.stat("a/tool").unwrap().modified,
        SystemTime::UNIX_EPOCH - Duration::from_millis(1500)
    );
    root.write("/home/user/a/link", "new").unwrap();
    let tool = files.stat("a/tool").unwrap();
    assert_eq!((tool.size, tool.mode, &*tool.owner), (3, 0o750, "user"));
    assert_eq!(
        root.write("note", "x").unwrap().path.to_str(),
        Some("/root/note")
    );

    assert_refused(
        files.read("/root/note"),
        ErrorKind::PermissionDenied,
        "read /root/note",
    );
    assert_refused(
        files.write("/etc/hosts", ""),
        ErrorKind::PermissionDenied,
        "/etc/hosts",
    );
    assert_refused(files.read("nope"), ErrorKind::NotFound, "/home/user/nope");
    assert_refused(files.read("a"), ErrorKind::IsADirectory, "read");
    assert_refused(files.write("a", ""), ErrorKind::IsADirectory, "write");
    assert_refused(
        files.read("a/pipe"),
        ErrorKind::InvalidInput,
        "not a plain file",
    );
    assert_refused(files.list("a/tool"), ErrorKind::NotADirectory, "list");
    assert_refused(
        files.make_folder("a/tool"),
        ErrorKind::AlreadyExists,
        "make",
    );
    assert_refused(files.rename("nope", "x/y"), ErrorKind::NotFound, "move");
    assert!(matches!(
        files.read("a/huge"),
        Err(Error::TooManyBytes { .. })
    ));
    assert_invalid(files.stat("\0"), "NUL");
    for path in ["", ".", "a/..", "/"] {
        assert_invalid(files.remove(path), "must end in a name");
    }

    assert!(files.make_folder("c/d").unwrap() && !files.make_folder("c").unwrap());
    files.rename("a/b", "c/e/f").unwrap();
    assert_eq!(names(&files, "c/e/f"), ["big"]);
    files.remove("a/link").unwrap();
    assert_eq!(files.read("a/tool").unwrap(), b"new");
    files.remove("c").unwrap();
    assert_refused(files.remove("c"), ErrorKind::NotFound, "remove");
}

#[test]
fn a_write_that_is_abandoned_or_does_not_fit_leaves_the_old_file() {
    let sandbox = sandbox();
    let files = sandbox.files();
    shell(
        &sandbox,
        "mkdir small; sudo mount -t tmpfs -o size=256k tmpfs small; echo old >small/file",
    );
    assert_refused(
        files.write("small/file", test_bytes(3 << 20)),
        ErrorKind::StorageFull,
        "small/file",
    );
    let mut writer = files.create("small/file").unwrap();
    writer.append(b"half").unwrap();
    drop(writer);
    wait_until("the draft is gone", || {
        shell(&sandbox, "ls -A small") == "file\n"
    });
    assert_eq!(files.read("small/file").unwrap(), b"old\n");
}

#[test]
fn a_watch_reports_changes_until_it_is_stopped_or_its_folder_is_removed() {
    let sandbox = sandbox();
    let files = sandbox.files();
    files.make_folder("w/old").unwrap();
    let (shallow, _) = files.watch("w", false).unwrap();
    let (_, mut deep) = files.watch("w", true).unwrap();
    let mut expect = |events: &[_]| {
        for event in events {
            assert_eq!(&deep.next().unwrap().unwrap(), event);
        }
    };

    files.write("w/old/a", "1").unwrap();
    files.write("w/old/a", "2").unwrap();
    expect(&[
        Created("old/a".into()),
        Written("old/a".into()),
        Written("old/a".into()),
    ]);
    files.rename("w/old", "w/new").unwrap();
    expect(&[
        MovedAway("old".into()),
        Created("new".into()),
        Created("new/a".into()),
    ]);
    shell(&sandbox, "cd w/new; echo >>a; chmod 600 a; rm a");
    expect(&[
        Written("new/a".into()),
        AttributesChanged("new/a".into()),
        Removed("new/a".into()),
    ]);

    let shallow = files.find_watch(shallow.id()).unwrap();
    let (seen, position) = shallow.poll(0).unwrap();
    assert_eq!(seen, [MovedAway("old".into()), Created("new".into())]);
    assert_eq!(shallow.poll(position).unwrap(), (Vec::new(), position));
    shallow.stop().unwrap();
    files.remove("w").unwrap();
    assert_eq!(shallow.events(position).unwrap().count(), 0);
    expect(&[Removed("new".into())]);
    assert_eq!(deep.count(), 0);
    assert_refused(files.watch("w", false), ErrorKind::NotFound, "watch");
    assert_refused(
        files.watch(".bashrc", false),
        ErrorKind::NotADirectory,
        "watch",
    );
}
