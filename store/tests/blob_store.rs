//! The blob store under damage, failures and leftovers.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, SystemTime};

use spacelet_store::{Blob, BlobInfo, BlobStore, Envelope, Layout, Sharing, checksum};
use tempfile::TempDir;

const ENVELOPE: Envelope = Envelope {
    file: "manifest",
    magic: *b"SPLTTEST",
    version: 1,
};
const LAYOUT: Layout = Layout {
    draft: "unfinished",
    is_ours: |file| file.ends_with(".part") || file == "identity",
    files_in_use: |manifest| {
        let blobs: Vec<BlobInfo> = ENVELOPE.decode(manifest).ok()?;
        let names = blobs.into_iter().map(|blob| blob.name);
        Some(names.chain(["identity".into()]).collect())
    },
    sharing: Some(Sharing {
        folder: ".parts",
        is_borrowed: |file| file.starts_with("root"),
    }),
};

fn new_store() -> (TempDir, BlobStore) {
    let folder = TempDir::new().unwrap();
    let store = BlobStore::new(folder.path().join("store"), LAYOUT);
    (folder, store)
}

fn temporary(name: &str) -> Blob {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(name.as_bytes()).unwrap();
    file.set_len(1 << 20).unwrap();
    Blob::temporary(name.into(), file)
}

/// The blob `root.part`, from the file `cached` in `folder`.
fn durable(folder: &TempDir) -> Blob {
    let path = folder.path().join("cached");
    fs::write(&path, "root").unwrap();
    // A check in the clock tick of the write is not recorded.
    thread::sleep(Duration::from_millis(25));
    let file = File::open(path).unwrap();
    let sum = checksum::seal(&file).unwrap();
    Blob::durable("root.part".into(), file, Some(sum))
}

fn put(store: &BlobStore, name: &str, blobs: &[&Blob]) -> io::Result<()> {
    let infos: Vec<_> = blobs.iter().map(|blob| blob.info().unwrap()).collect();
    store.put(name, &ENVELOPE.encode(&infos)?, blobs.iter().copied())
}

fn opens(store: &BlobStore, name: &str, blob: &Blob) -> bool {
    let entry = store.read(name).unwrap();
    entry.open(&blob.info().unwrap()).unwrap().is_some()
}

fn files(store: &BlobStore, folder: &str) -> Vec<String> {
    let listing = fs::read_dir(store.root().join(folder)).unwrap();
    let mut names: Vec<_> = listing
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn entries_share_a_blob_until_the_last_is_gone() {
    let (_folder, store) = new_store();
    assert!(store.names().unwrap().is_empty());
    let old = temporary("old.part");
    put(&store, "b", &[&old]).unwrap();
    put(&store, "a", &[&old]).unwrap();
    assert_eq!(store.names().unwrap(), ["a", "b"]);
    let stored = store.root().join("a/old.part").metadata().unwrap();
    assert_eq!(stored.nlink(), 3);
    assert!(stored.blocks() * 512 < stored.len());

    put(&store, "a", &[&temporary("new.part")]).unwrap();
    assert_eq!(files(&store, "a"), ["manifest", "new.part"]);
    assert!(opens(&store, "b", &old));
    store.remove("b").unwrap();
    assert_eq!(files(&store, ""), [".parts", "a"]);
    assert_eq!(files(&store, ".parts"), ["new.part"]);
    assert_eq!(store.remove("b").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(store.read("b").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_durable_blob_is_linked_and_not_read_again() {
    let (folder, store) = new_store();
    let root = durable(&folder);
    let modified = root.file().metadata().unwrap().modified().unwrap();
    // Only reading the file would notice this.
    fs::write(folder.path().join("cached"), "toor").unwrap();
    root.file().set_modified(modified).unwrap();
    put(&store, "a", &[&root]).unwrap();
    assert_eq!(root.file().metadata().unwrap().nlink(), 3);
    assert!(opens(&store, "a", &root));
}

#[test]
fn a_damaged_blob_does_not_open_and_a_new_put_replaces_it() {
    let (_folder, store) = new_store();
    let blob = temporary("memory.part");
    put(&store, "a", &[&blob]).unwrap();
    let path = store.root().join("a/memory.part");
    let mut file = File::options().write(true).open(&path).unwrap();
    file.write_all(b"x").unwrap();
    assert!(!opens(&store, "a", &blob));
    put(&store, "a", &[&blob]).unwrap();
    assert!(opens(&store, "a", &blob));
    fs::remove_file(path).unwrap();
    assert!(!opens(&store, "a", &blob));
}

#[test]
fn a_failed_put_changes_nothing() {
    let (folder, store) = new_store();
    put(&store, "a", &[&temporary("old.part")]).unwrap();
    let root = durable(&folder);
    fs::write(folder.path().join("cached"), "damaged").unwrap();
    for name in ["a", "b"] {
        let error = put(&store, name, &[&temporary("new.part"), &root]).unwrap_err();
        assert!(error.to_string().contains("its root.part file"), "{error}");
    }
    assert_eq!(files(&store, ""), [".parts", "a"]);
    assert_eq!(files(&store, "a"), ["manifest", "old.part"]);
    assert_eq!(files(&store, ".parts"), ["old.part"]);
}

#[test]
fn an_attachment_is_written_once_and_lasts_as_long_as_its_entry() {
    let folder = TempDir::new().unwrap();
    let layout = Layout {
        sharing: None,
        ..LAYOUT
    };
    let store = BlobStore::new(folder.path(), layout);
    let attach = |text: &str| store.attach("a", "identity", text.into());
    assert_eq!(attach("early").unwrap_err().kind(), ErrorKind::NotFound);
    put(&store, "a", &[&temporary("old.part")]).unwrap();
    assert_eq!(attach("first").unwrap(), "first");
    put(&store, "a", &[&temporary("new.part")]).unwrap();
    assert_eq!(attach("second").unwrap(), "first");
    store.remove("a").unwrap();
    assert_eq!(store.attachment("a", "identity"), None);
    assert!(files(&store, "").is_empty());
}

#[test]
fn sweeps_delete_only_our_own_leftovers() {
    let (_folder, store) = new_store();
    let paths = [
        "later/manifest",
        "later/a.part",
        "young/b.part",
        "old/b.part",
        "yours/notes.txt",
        ".parts/a.part",
        ".parts/c.part",
    ]
    .map(|name| store.root().join(name));
    for path in &paths {
        let parent = path.parent().unwrap();
        fs::create_dir_all(parent).unwrap();
        fs::write(path, "x").unwrap();
        if !parent.ends_with("young") {
            let parent = File::open(parent).unwrap();
            parent.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
    }
    let existing = || paths.each_ref().map(|path| path.exists());
    store.sweep_abandoned();
    assert_eq!(existing(), [true, true, true, false, true, true, false]);
    store.remove_leftovers().unwrap();
    assert_eq!(existing(), [true, true, false, false, true, true, false]);
}
