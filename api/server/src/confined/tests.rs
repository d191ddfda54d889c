use std::fs::{self, Permissions};
use std::io::{ErrorKind, read_to_string};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::thread;

use rustix::fs::{CWD, FileType, Mode, mkdirat, mknodat, open, openat};
use tempfile::TempDir;

use super::tree::FOLDER_HANDLE;
use super::{ConfinedFolder, ConfinedPath, MIN_ENTRY_BYTES};

/// A confined folder, with a file named `secret` beside it.
struct Scene {
    outside: TempDir,
    inside: PathBuf,
    folder: ConfinedFolder,
}

impl Scene {
    fn new() -> Self {
        let outside = tempfile::tempdir().unwrap();
        let inside = outside.path().join("inside");
        fs::create_dir(&inside).unwrap();
        fs::write(outside.path().join("secret"), vec![1; 1 << 20]).unwrap();
        Self {
            folder: ConfinedFolder::open(&inside).unwrap(),
            outside,
            inside,
        }
    }

    fn assert_outside_is_untouched(&self) {
        let secret = fs::metadata(self.outside.path().join("secret")).unwrap();
        assert_eq!(secret.len(), 1 << 20);
        assert_ne!(secret.permissions().mode() & 0o777, 0);
        assert_eq!(fs::read_dir(&self.outside).unwrap().count(), 2);
    }
}

fn path(text: &str) -> ConfinedPath {
    ConfinedPath::new(text).unwrap()
}

#[test]
fn a_path_has_only_plain_names() {
    assert_eq!(path("/a/./b//"), path("a/b"));
    assert_eq!(path("/"), path("."));
    for text in ["..", "a/../b", "a\0", &"a/".repeat(2048)] {
        assert!(ConfinedPath::new(text).is_err(), "{text:?}");
    }
}

#[test]
fn a_link_is_followed_only_while_it_stays_inside() {
    let scene = Scene::new();
    let Scene { inside, folder, .. } = &scene;
    let drafts = tempfile::tempdir().unwrap();
    let draft = drafts.path().join("draft");
    fs::write(&draft, "new").unwrap();
    symlink("..", inside.join("relative")).unwrap();
    symlink(scene.outside.path(), inside.join("absolute")).unwrap();
    for link in ["relative", "absolute"] {
        let secret = path(&format!("{link}/secret"));
        let errors = [
            folder.open_file(&secret).err(),
            folder.describe(&secret).err(),
            folder.names(&path(link)).err(),
            folder.make_folders(&path(&format!("{link}/a/b"))).err(),
            folder.replace(&secret, &draft).err(),
            folder.set_mode(&secret, 0).err(),
            folder.remove(&secret).err(),
        ];
        for error in errors {
            assert!(error.unwrap().to_string().contains("leads outside"));
        }
    }
    assert_eq!(folder.measure().unwrap().bytes, 2 * MIN_ENTRY_BYTES);

    symlink("../secret", inside.join("file")).unwrap();
    folder.replace(&path("file"), &draft).unwrap();
    folder.make_link(&path("near"), "file".as_ref()).unwrap();
    let file = folder.open_file(&path("near")).unwrap();
    assert_eq!(read_to_string(file).unwrap(), "new");
    let strict = ConfinedFolder::open(inside).unwrap().without_links();
    assert!(strict.open_file(&path("near")).is_err());
    folder.remove(&path("absolute")).unwrap();
    scene.assert_outside_is_untouched();
}

#[test]
fn a_pipe_or_a_socket_is_never_opened() {
    let Scene {
        outside: _outside,
        inside,
        folder,
    } = Scene::new();
    let mode = Mode::from(0o666);
    mknodat(CWD, inside.join("pipe"), FileType::Fifo, mode, 0).unwrap();
    let _listener = UnixListener::bind(inside.join("socket")).unwrap();
    assert_eq!(folder.measure().unwrap().bytes, 2 * MIN_ENTRY_BYTES);
    for name in ["pipe", "socket"].map(path) {
        let error = folder.open_file(&name).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        let error = folder.names(&name).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotADirectory);
        folder.remove(&name).unwrap();
    }
}

#[test]
fn a_deep_and_unreadable_tree_is_measured_and_removed_on_a_small_stack() {
    const DEPTH: u64 = 5000;
    let scene = Scene::new();
    let mut deepest = open(&scene.inside, FOLDER_HANDLE, Mode::empty()).unwrap();
    for _ in 0..DEPTH {
        mkdirat(&deepest, "d", Mode::from(0o700)).unwrap();
        deepest = openat(&deepest, "d", FOLDER_HANDLE, Mode::empty()).unwrap();
    }
    drop(deepest);
    symlink(scene.outside.path(), scene.inside.join("d/out")).unwrap();
    let lock = || fs::set_permissions(scene.inside.join("d/d"), Permissions::from_mode(0o000));
    thread::scope(|scope| {
        let work = || {
            lock().unwrap();
            let bytes = scene.folder.measure().unwrap().bytes;
            assert_eq!(bytes, (DEPTH + 1) * MIN_ENTRY_BYTES);
            lock().unwrap();
            scene.folder.remove(&path("d")).unwrap();
        };
        let small_stack = thread::Builder::new().stack_size(64 << 10);
        small_stack.spawn_scoped(scope, work).unwrap();
    });
    assert!(scene.folder.names(&path("")).unwrap().is_empty());
    scene.assert_outside_is_untouched();
}

#[test]
fn hard_links_count_once_and_a_rename_shows_between_two_measurements() {
    let scene = Scene::new();
    let Scene { inside, folder, .. } = &scene;
    folder.make_folders(&path("a/b")).unwrap();
    fs::write(inside.join("a/file"), vec![1; 1 << 20]).unwrap();
    fs::hard_link(inside.join("a/file"), inside.join("same")).unwrap();
    let first = folder.measure().unwrap();
    assert!((1 << 20..2 << 20).contains(&first.bytes));
    assert!(folder.measure().unwrap().confirms(&first));
    // Change times advance in steps of some milliseconds.
    while folder.measure().unwrap().confirms(&first) {
        fs::rename(inside.join("a/file"), inside.join("a/b/file")).unwrap();
        fs::rename(inside.join("a/b/file"), inside.join("a/file")).unwrap();
    }
}
